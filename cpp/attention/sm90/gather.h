// Fills the stages of an sm90 pipeline with rows that one TMA copy cannot load: pages, and 8-bit values.
#pragma once

#include "attention/params/forward.h"
#include "tile/pipeline.h"
#include "tile/shared.h"
#include "tile/staged.h"

namespace fmha {

// Where TMA finds a pool's rows.
struct PoolMap {
  const TensorMap& map;
  int batch, head;
};

// The producer's whole warpgroup calls these, and all of it arrives. A stage is a SharedTile.
template <DType kType, KvFormat kFormat, bool kEvictFirst = false>
struct Gather {
  // The threads store to a stage themselves, and so wait for its copies before they commit it.
  static constexpr bool kStores = kFormat.is_8_bit() || kMisalignedOperands;

  // At a stage's barrier: one for each warp or, since a copy arrives for its own thread, for each thread.
  static constexpr int kArrivals = kStores ? kWarpgroupWarps : kWarpgroupSize;
  // A thread holds addresses, and any values that it widens.
  static FMHA_CONSTEXPR int registers(int consumers) {
    return consumers == 2 && !kFormat.is_8_bit() ? 40 : 56;
  }

  // For a consumer that has waited for a stage. In the producer, this fence would wait for its later copies.
  static FMHA_DEVICE void before_mma() {
    if constexpr (kStores) ptx::fence_async_proxy();
  }

  // TMA cannot zero the rows that a tile must not see, so a block that has any goes by cp.async.
  template <class Stage, int kStages, class Rows>
  static FMHA_DEVICE void fill(Pipeline<Stage, kStages>& pipeline, Rows rows, PoolMap pool,
                               int first_column = 0) {
    if constexpr (kFormat.page_box_rows(Stage::kHeight) > 0 && !kStores) {
      if (rows.has_all(Stage::kHeight)) return fill_by_tma(pipeline, rows, pool, first_column);
    }
    start(pipeline.acquire(), rows, first_column);
    if constexpr (kStores) {
      ptx::cp_async_commit_and_wait();
      finish<Rows>(pipeline);
    } else {
      pipeline.commit_with_copies();
    }
  }

  // With `kStores`, these two halves of `fill` let several stages load at once.
  template <class Stage, class Rows>
  static FMHA_DEVICE void start(Stage& stage, Rows rows, int first_column = 0) {
    StagedTile<kType, Stage::kHeight>{stage.bytes}.template load<kWarpgroupSize, Stage::kColumns>(
        rows, first_column);
  }
  template <class Rows, class Stage, int kStages>
  static FMHA_DEVICE void finish(Pipeline<Stage, kStages>& pipeline) {
    StagedTile<kType, Stage::kHeight>{pipeline.current().bytes}
        .template widen<kWarpgroupSize, Stage::kColumns, Rows>();
    pipeline.commit();
  }

 private:
  // Each warp takes a quarter of the rows.
  template <class Stage, int kStages, class Rows>
  static FMHA_DEVICE void fill_by_tma(Pipeline<Stage, kStages>& pipeline, Rows rows, PoolMap pool,
                                      int first_column) {
    constexpr int kWarpRows = Stage::kHeight / kWarpgroupWarps,
                  kBoxRows = kFormat.page_box_rows(Stage::kHeight);
    const int first_row = ptx::warp_index() * kWarpRows;
    int pool_rows[kWarpRows / kBoxRows];
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kBoxRows)
      pool_rows[row / kBoxRows] = rows.pool_row(first_row + row);
    Stage& stage = pipeline.acquire();
    if (ptx::elect_one()) {
      pipeline.full().arrive_expect_tx(Stage::kBytes / kWarpgroupWarps);
#pragma unroll
      for (int row = 0; row < kWarpRows; row += kBoxRows)
        stage.template load<kEvictFirst>(pool.map, pool.batch, pool_rows[row / kBoxRows], pool.head,
                                         pipeline.full(), first_column, first_row + row);
      pipeline.full().arrive(kWarpSize - 1);
    }
    pipeline.advance();
  }
};

}  // namespace fmha
