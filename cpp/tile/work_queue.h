// How a persistent block gets its tiles: the producer draws each, and passes it on to the consumers.
#pragma once

#include "core/schedule.h"
#include "tile/ring.h"

namespace fmha {

class WorkQueue {
 public:
  static constexpr int kStages = 2;

  struct Storage {
    RingBarriers<kStages> barriers;
    Work slots[kStages];
  };

  FMHA_DEVICE explicit WorkQueue(Storage& storage) : ring_(storage.slots, storage.barriers) {}

  // For the producer: calls `load(work, draw_next)` for each of the block's tiles. `load` calls `draw_next`
  // once, shortly before its end: drawing sooner balances the blocks worse, and later exposes the latency.
  template <class Load>
  FMHA_DEVICE void produce(const Schedule& schedule, u32* tickets, Load load) {
    int ticket = ptx::block_index() - ptx::block_count();
    while (true) {
      const int index = ptx::uniform(ticket) + ptx::block_count();
      const Work work = uniform(schedule.at(index));
      ring_.fill([&](Work& slot, ptx::Barrier& full) { slot = work, full.arrive(); });
      if (!work.exists()) return;
      load(work, [&] { ticket = tickets ? ptx::fetch_and_increment(tickets) : index; });
    }
  }

  // For the consumers.
  FMHA_DEVICE Work receive() {
    const Work work = uniform(ring_.wait());
    ring_.release();
    return work;
  }

 private:
  static FMHA_DEVICE Work uniform(Work work) {
    return {ptx::uniform(work.tile), ptx::uniform(work.head), ptx::uniform(work.batch)};
  }

  Ring<Work, kStages> ring_;
};

}  // namespace fmha
