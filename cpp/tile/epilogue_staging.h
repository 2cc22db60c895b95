// Stores a warp's accumulators through a staging buffer in shared memory and TMA, so that it need not wait.
#pragma once

#include "tile/shared.h"

namespace fmha {

// Waits until TMA has read the warp's staging buffers. A block must not exit before that.
FMHA_DEVICE void wait_for_staging() {
  ptx::tma_store_wait_read();
  ptx::sync_warp();
}

// Calls `write()` in all lanes once the staging buffer is free, then `send()` in one.
template <class Write, class Send>
FMHA_DEVICE void store_through_staging(Write write, Send send) {
  wait_for_staging();
  write();
  ptx::fence_async_proxy_as_warp();
  if (ptx::elect_one()) send(), ptx::tma_store_commit();
}

// Stores 16 rows, rounded to kType, kColumns at a time.
template <DType kType, int kColumns>
struct OutputStaging {
  SharedTile<kType, fragment::kWarpRows, kColumns> tile;

  // Each row is first multiplied by its factor. The map's box is 16 rows of one slab.
  template <int kFirst = 0, int kAllColumns>
  FMHA_DEVICE void store(const TensorMap& map, int batch, int row, int head,
                         const Accumulator<kAllColumns>& from, const float (&factors)[2]) {
    constexpr int kCount = least(kColumns, kAllColumns - kFirst);
    store_through_staging(
        [&] {
          tile.template write<kCount>(
              [&](int i) { return from.template pair<kType>(kFirst / 4 + i, factors); });
        },
        [&] { tile.template store<kCount>(map, {batch, row, head, kFirst}); });
    if constexpr (kFirst + kCount < kAllColumns) store<kFirst + kCount>(map, batch, row, head, from, factors);
  }
};

// An accumulator in register order, for TMA to add to floats in global memory.
template <int kColumns>
struct AccumulatorStaging {
  Vector<float, 4> runs[kColumns / 8][kWarpSize];

  FMHA_DEVICE void write(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      runs[i][ptx::lane()] = {from.x[4 * i], from.x[4 * i + 1], from.x[4 * i + 2], from.x[4 * i + 3]};
    }
  }
};

}  // namespace fmha
