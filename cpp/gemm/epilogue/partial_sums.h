// Adds up a tile's partial sums in shared memory, over the slices of each of kSplits thread blocks.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

// The tile's patches are dealt to the blocks in turn, and a block's to its kWarps warps. So all of a warp's
// have the same columns.
template <QuantizedTiling kTiling, int kSplits, int kWarps>
class PartialSums {
  static constexpr int kAlongN = kTiling.n / fragment::kWarpRows, kSources = kSplits * kTiling.slices;
  static constexpr int kPatches = kTiling.patches();
  static_assert(kWarps % kAlongN == 0);

  AccumVector x_[ceil_div(kPatches, kSplits)][kSources][kWarpSize];

 public:
  static FMHA_DEVICE LaneCells cells_of(const QuantizedTile& tile, int split, int warp) {
    const u32 patch = warp * kSplits + split;
    return lane_cells(tile, patch / kAlongN * kPatchM, patch % kAlongN * fragment::kWarpRows,
                      kWarps * kSplits / kAlongN * kPatchM);
  }

  static FMHA_DEVICE int bytes_to_receive(int split) {
    return ceil_div(kPatches - split, kSplits) * sizeof(x_[0]);
  }

  // Calls `write(split, place, sums)` for each of a warp's patches, which that block is to add up.
  template <class Write>
  FMHA_DEVICE void send(int source, int first_n, const Accumulator<kTiling.m>& acc, Write write) {
#pragma unroll
    for (int i = 0; i < kTiling.m / kPatchM; ++i) {
      const u32 patch = i * kAlongN + floor_div(first_n, fragment::kWarpRows);
      write(patch % kSplits, x_[patch / kSplits][source][ptx::lane()], patch_of(acc, i));
    }
  }

  // Calls `take(i, total)` for the warp's patches that have rows of y, numbered as in `cells_of`.
  template <class Take>
  FMHA_DEVICE void for_each_total(const QuantizedTile& tile, int split, int warp, Take take) const {
    const int count = ceil_div(ceil_div(tile.rows.size(), kPatchM) * kAlongN - split, kSplits);
#pragma unroll(kTiling.m > 64 ? 2 : 1)
    for (int i = 0; warp + i * kWarps < count; ++i)
      take(i, sum_in_order(kSources, [&](int source) { return x_[warp + i * kWarps][source][ptx::lane()]; }));
  }
};

}  // namespace fmha
