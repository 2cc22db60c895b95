// The kernel that packs a dense mask into MaskBits, so that a lane gets a block's bits with one load.
#pragma once

#include "attention/params/build_block_mask.h"
#include "base/fragment.h"
#include "tile/global.h"

namespace fmha {

// Whichever side is stationary, adjacent lanes read adjacent keys, and each lane ends up with one row.
template <PackMaskConfig kConfig>
class PackMask {
  static constexpr int kLanes = MaskBits::kLanes;

 public:
  using Params = PackMaskParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.needed && !*params.needed) return;
    const MaskBits& bits = params.bits;
    const u32 index = ptx::block_index(), bands = ceil_div(bits.rows, PackMaskConfig::kWarps * kWarpSize);
    const int group = index / bands % bits.groups(), matrix = index / bands / bits.groups();
    const int first_row = (index % bands * PackMaskConfig::kWarps + ptx::warp_index()) * kWarpSize;
    const auto cell = [&](int row, int lane, int slot) {
      const int clamped_row = least(first_row + row, bits.rows - 1);
      const int column =
          least(group * MaskBits::kGroupColumns + fragment::column(lane, slot), bits.columns - 1);
      const PairLayout& layout = params.layout;
      return params
          .mask[matrix * layout.matrix_size + (kConfig.kv_stationary ? layout.offset(column, clamped_row)
                                                                     : layout.offset(clamped_row, column))];
    };
    if (first_row >= bits.rows) return;

    Vector<u32, kLanes> words{};
#pragma unroll 8
    for (int i = 0; i < kWarpSize; ++i) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if constexpr (kConfig.kv_stationary) {
          words.x[lane] |= u32(cell(ptx::lane(), lane, i)) << i;
        } else {
          const u32 word = ptx::ballot(cell(i, lane, ptx::lane()));
          if (ptx::lane() == i) words.x[lane] = word;
        }
      }
    }
    const int row = first_row + ptx::lane();
    if (row < bits.rows) *reinterpret_cast<Vector<u32, kLanes>*>(bits.row_of(matrix, row, group)) = words;
  }
};

}  // namespace fmha
