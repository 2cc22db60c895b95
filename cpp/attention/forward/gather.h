// Fills the stages of an sm90 pipeline by cp.async, from rows that TMA cannot load: pages, and 8-bit values.
#pragma once

#include "attention/params/forward.h"
#include "tile/pipeline.h"
#include "tile/shared.h"
#include "tile/staged.h"

namespace fmha {

// All the producer warpgroup's threads call these. Each stage is a SharedTile.
template <DType kType, KvFormat kFormat>
struct Gather {
  // The threads store to a stage themselves, so they must wait for its copies, and fence, before they commit.
  static constexpr bool kStores = kFormat.is_8_bit() || kMisalignedOperands;

  template <class Pipeline, class Rows>
  static FMHA_DEVICE void fill(Pipeline& pipeline, Rows rows, int first_column = 0) {
    start(pipeline.acquire(), rows, first_column);
    if constexpr (kStores) {
      ptx::cp_async_commit_and_wait();
      finish<Rows>(pipeline);
    } else {
      pipeline.commit_after_copies();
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
    ptx::fence_async_proxy();
    pipeline.commit();
  }
};

}  // namespace fmha
