// How a persistent block gets its tiles: the producer draws each, and passes it on to the consumers.
#pragma once

#include "base/schedule.h"
#include "tile/pipeline.h"

namespace fmha {

class TileScheduler {
 public:
  static constexpr int kStages = 2;

  struct Storage {
    PipelineBarriers<kStages> barriers;
    WorkTile stages[kStages];
  };

  FMHA_DEVICE explicit TileScheduler(Storage& storage) : pipeline_(storage.stages, storage.barriers) {}

  // For the producer: calls `load(work, draw_next)` for each of the block's tiles. `load` calls
  // `prefetch_next` once, shortly before its end: drawing sooner balances the blocks worse, and later exposes
  // the latency. If tiles wait for earlier ones, there must be `tickets`, however few the tiles. Even the
  // first is then drawn, so that none belongs to a block that has yet to start: CUDA does not promise that it
  // will.
  template <bool kTilesWait = false, class Load>
  FMHA_DEVICE void produce(const Schedule& schedule, u32* tile_counter, Load load) {
    const int assigned = kTilesWait ? 0 : ptx::block_count();
    int fetched = kTilesWait ? ptx::fetch_and_increment(tile_counter) : ptx::block_index() - assigned;
    while (true) {
      const int index = ptx::uniform(fetched) + assigned;
      const WorkTile work = uniform(schedule.at(index));
      pipeline_.fill([&](WorkTile& stage, ptx::Mbarrier& full) { stage = work, full.arrive(); });
      if (!work.exists()) return;
      load(work, [&] { fetched = tile_counter ? ptx::fetch_and_increment(tile_counter) : index; });
    }
  }

  // For the consumers.
  FMHA_DEVICE WorkTile receive() {
    const WorkTile work = uniform(pipeline_.wait());
    pipeline_.release();
    return work;
  }

 private:
  static FMHA_DEVICE WorkTile uniform(WorkTile work) {
    return {ptx::uniform(work.tile), ptx::uniform(work.head), ptx::uniform(work.batch)};
  }

  Pipeline<WorkTile, kStages> pipeline_;
};

}  // namespace fmha
