// Adds up a tile's partial sums through shared memory, over the slices of each of kSplits thread blocks.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

// Each slice of each block is a "source", and the tile's patches are dealt to the sources in turn. A patch's
// owner keeps its own sums in registers, and the others send theirs to its block. `first_n` is the warp's.
template <QuantizedTiling kTiling, int kSplits>
class PartialSums {
  static constexpr int kSources = kSplits * kTiling.slices, kPatches = kTiling.patches();
  static constexpr int kAlongM = kTiling.m / kPatchM;

  AccumVector x_[kTiling.slices][ceil_div(kPatches, kSources)][greatest(kSources - 1, 1)][kWarpSize];

  static FMHA_DEVICE u32 patch(int first_n, int i) {
    return floor_div(first_n, fragment::kWarpRows) * kAlongM + i;
  }
  static FMHA_DEVICE int owner(int first_n, int i) {
    return (kAlongM % kSources ? patch(first_n, i) : i) % kSources;
  }

 public:
  static FMHA_DEVICE int source_of(int split, int slice) { return slice * kSplits + split; }
  static FMHA_DEVICE bool owns(int source, int first_n, int i) { return owner(first_n, i) == source; }

  static FMHA_DEVICE int bytes_to_receive(int split) {
    return ceil_div(kPatches - split, kSplits) * sizeof(x_[0][0]);
  }

  // Calls `write(split, place, sums)` for each of the warp's patches that another source owns.
  template <class Write>
  FMHA_DEVICE void send(int source, int first_n, const Accumulator<kTiling.m>& acc, Write write) {
#pragma unroll
    for (int first = 0; first < least(kSources, kAlongM); ++first) {
      const u32 to = owner(first_n, first);
      if (to == source) continue;
      auto* places = x_[to / kSplits] + patch(first_n, first) / kSources;
#pragma unroll
      for (int i = first; i < kAlongM; i += kSources)
        write(to % kSplits, places[i / kSources][source - (source > to)][ptx::lane()], patch_of(acc, i));
    }
  }

  // Of a patch that the warp owns.
  FMHA_DEVICE AccumVector total(int source, int first_n, const Accumulator<kTiling.m>& acc, int i) const {
    const auto& others =
        x_[floor_div(source, kSplits)][patch(first_n, i % kSources) / kSources + i / kSources];
    return sum_in_order<kSources>(
        kSources, [&](int j) { return j == 0 ? patch_of(acc, i) : others[j - 1][ptx::lane()]; });
  }
};

}  // namespace fmha
