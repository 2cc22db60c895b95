// A ring of slots in shared memory that one warp fills and several warps read.
#pragma once

#include "base/tensor.h"
#include "ptx/barrier.h"
#include "ptx/thread.h"

namespace fmha {

template <int kStages>
struct PipelineBarriers {
  ptx::Mbarrier full[kStages], empty[kStages];

  FMHA_DEVICE void init(int reading_warps) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) full[stage].init(1), empty[stage].init(reading_warps);
  }
};

// Counts a warp as one arrival. Its lanes must have finished with whatever the barrier guards.
FMHA_DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  if (ptx::lane() == 0) barrier.arrive();
}

// A position in a ring, and the parity of the number of laps so far.
template <int kStages>
struct PipelineState {
  static constexpr bool kWrapsAlone = (kStages & (kStages - 1)) == 0;
  u32 count = 0;  // Only its value modulo two laps matters.

  FMHA_DEVICE u32 lap() const { return kWrapsAlone ? count / kStages % 2 : count >= kStages; }
  FMHA_DEVICE u32 stage() const { return kWrapsAlone ? count % kStages : count - lap() * kStages; }
  FMHA_DEVICE void advance() { count = kWrapsAlone || count + 1 < 2 * kStages ? count + 1 : 0; }
};

// Each thread keeps its own Ring, and goes through the slots in the same order.
template <class Slot, int kStages>
class Pipeline {
 public:
  FMHA_DEVICE Pipeline(Slot (&slots)[kStages], PipelineBarriers<kStages>& barriers,
                       PipelineState<kStages> at = {})
      : slots_(slots), barriers_(barriers), at_(at) {}

  FMHA_DEVICE u32 stage() const { return at_.stage(); }
  FMHA_DEVICE u32 lap() const { return at_.lap(); }
  FMHA_DEVICE Slot& current() const { return slots_[at_.stage()]; }

  // For the producer: waits for a free slot and calls `write(slot, barrier)` in one lane, which must arrive
  // once.
  template <class Write>
  FMHA_DEVICE void fill(Write write) {
    barriers_.empty[at_.stage()].wait(at_.lap() ^ 1);
    if (ptx::elect_one()) write(current(), barriers_.full[at_.stage()]);
    at_.advance();
  }

  // For the producer, when the slots are tiles.
  FMHA_DEVICE void load(const TensorMap& map, int batch, int row, int head, int first_column = 0) {
    fill([&](Slot& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(Slot::kBytes);
      tile.load(map, batch, row, head, full, first_column);
    });
  }

  // For the readers. A warp that reads a tile with its own loads needs `fence_async_proxy_as_warp` between
  // those and the release, or TMA's next copy could overtake them.
  FMHA_DEVICE Slot& wait() {
    barriers_.full[at_.stage()].wait(at_.lap());
    return current();
  }
  FMHA_DEVICE void release() {
    arrive_as_warp(barriers_.empty[at_.stage()]);
    at_.advance();
  }
  // Leaves the release to a copy of this Ring that follows behind.
  FMHA_DEVICE void advance() { at_.advance(); }

 private:
  Slot* slots_;
  PipelineBarriers<kStages>& barriers_;
  PipelineState<kStages> at_;
};

}  // namespace fmha
