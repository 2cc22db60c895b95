// Stores a warpgroup's part of a tile of y through shared memory. All blocks finish their tiles together, and
// their stores would queue. TMA does that waiting while the next tile's MMAs run.
#pragma once

#include "gemm/epilogue/quantized.h"
#include "tile/shared.h"

namespace fmha {

template <QuantizedTiling kTiling>
class StagedStore {
  static constexpr int kRows = kTiling.staged_m, kBoxRows = kTiling.y_box().rows;

 public:
  // `warp` counts within the warpgroup.
  FMHA_DEVICE StagedStore(char* staging, const TensorMap& y, int warp)
      : staging_(staging), y_(y), warp_(warp) {}

  // Before the staging is written or the block exits. For the former, a barrier must follow.
  static FMHA_DEVICE void wait_until_read() { ptx::tma_store_wait_read(); }

  // `pair(patch, row)` gives the thread's values, and `sync()` is the warpgroup's barrier.
  template <int kM, int kFirst = 0, class Pair, class Sync>
  FMHA_DEVICE void store(ptx::BoxOrigin at, Pair pair, Sync sync) const {
    constexpr int kCount = least(kRows, kM - kFirst), kPairs = kCount / kPatchM * 2;
    u32 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = pair(kFirst / kPatchM + i / 2, i % 2);
    if constexpr (kFirst > 0) wait_until_read(), sync();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int first = swizzle::offset(kRows, fragment::column(ptx::lane(), i % 2),
                                        warp_ * fragment::kWarpRows + lane_n(0));
      *reinterpret_cast<u32*>(staging_ + first + i / 2 * swizzle::kPeriodBytes) = pairs[i];
    }
    ptx::fence_async_proxy(), sync();
    if (ptx::elect_one()) {
#pragma unroll
      for (int i = 0; i < kCount; i += kWarpgroupWarps * kBoxRows) {
        const int row = i + warp_ * kBoxRows;
        if (row < kCount)
          ptx::tma_store(y_, {at.batch, at.row + kFirst + row, 0, at.column},
                         staging_ + row * swizzle::kRowBytes);
      }
      ptx::tma_store_commit();
    }
    ptx::sync_warp();
    if constexpr (kFirst + kRows < kM) store<kM, kFirst + kRows>(at, pair, sync);
  }

 private:
  char* staging_;
  const TensorMap& y_;
  int warp_;
};

}  // namespace fmha
