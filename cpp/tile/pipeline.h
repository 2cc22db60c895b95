// A producer-consumer pipeline: stages in shared memory that one warp fills and several warps read.
#pragma once

#include "base/tensor.h"
#include "ptx/barrier.h"
#include "ptx/thread.h"

namespace fmha {

template <int kStages>
struct PipelineBarriers {
  ptx::Mbarrier full[kStages], empty[kStages];

  FMHA_DEVICE void init(int consumer_warps, int producers = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      full[stage].init(producers), empty[stage].init(consumer_warps);
  }
};

// Counts a warp as one arrival. Its lanes must have finished with whatever the barrier guards.
FMHA_DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  if (ptx::lane() == 0) barrier.arrive();
}

template <int kStages>
struct PipelineState {
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;
  u32 count = 0;  // Only its value modulo 2 * kStages matters.

  FMHA_DEVICE u32 phase() const { return kPowerOfTwo ? count / kStages % 2 : count >= kStages; }
  FMHA_DEVICE u32 stage() const { return kPowerOfTwo ? count % kStages : count - phase() * kStages; }
  FMHA_DEVICE void advance() { count = kPowerOfTwo || count + 1 < 2 * kStages ? count + 1 : 0; }
};

// Each thread keeps its own Pipeline object, and goes through the stages in the same order.
template <class Stage, int kStages>
class Pipeline {
 public:
  FMHA_DEVICE Pipeline(Stage (&stages)[kStages], PipelineBarriers<kStages>& barriers,
                       PipelineState<kStages> state = {})
      : stages_(stages), barriers_(barriers), state_(state) {}

  FMHA_DEVICE u32 stage() const { return state_.stage(); }
  FMHA_DEVICE u32 phase() const { return state_.phase(); }
  FMHA_DEVICE Stage& current() const { return stages_[state_.stage()]; }

  // Producer: waits for an empty stage. A warp whose lanes fill it then calls one of the commits.
  FMHA_DEVICE Stage& acquire() {
    barriers_.empty[state_.stage()].wait(state_.phase() ^ 1);
    return current();
  }
  FMHA_DEVICE void commit() {
    ptx::sync_warp(), arrive_as_warp(barriers_.full[state_.stage()]), state_.advance();
  }
  // For a barrier that counts threads. Each arrives once its cp.async copies have landed.
  FMHA_DEVICE void commit_with_copies() { full().arrive_after_copies(), state_.advance(); }
  FMHA_DEVICE ptx::Mbarrier& full() const { return barriers_.full[state_.stage()]; }

  // Producer: waits for an empty stage and calls `write(stage, full)` in one lane, which must arrive once.
  template <class Write>
  FMHA_DEVICE void fill(Write write) {
    acquire();
    if (ptx::elect_one()) write(current(), barriers_.full[state_.stage()]);
    state_.advance();
  }

  // Producer: fills the next stage, a SharedTile, by TMA.
  FMHA_DEVICE void load(const TensorMap& map, int batch, int row, int head, int first_column = 0) {
    fill([&](Stage& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(Stage::kBytes);
      tile.load(map, batch, row, head, full, first_column);
    });
  }

  // Consumer. A warp that reads a tile with its own loads needs `fence_async_proxy_as_warp` between those and
  // the release, or TMA's next copy could overtake them.
  FMHA_DEVICE Stage& wait() {
    barriers_.full[state_.stage()].wait(state_.phase());
    return current();
  }
  FMHA_DEVICE Stage& next() const { return advanced().current(); }
  FMHA_DEVICE Stage& wait_for_next() const { return advanced().wait(); }
  FMHA_DEVICE void release() {
    arrive_as_warp(barriers_.empty[state_.stage()]);
    state_.advance();
  }
  // Moves on without a release: a trailing copy of this Pipeline makes it, or nothing more is loaded.
  FMHA_DEVICE void advance() { state_.advance(); }

 private:
  FMHA_DEVICE Pipeline advanced() const {
    Pipeline copy = *this;
    return copy.advance(), copy;
  }

  Stage* stages_;
  PipelineBarriers<kStages>& barriers_;
  PipelineState<kStages> state_;
};

}  // namespace fmha
