// A persistent block's tile scheduler: the producer fetches each tile, and passes it on to the consumers.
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

  // Producer: calls `load(work, prefetch_next)` for each of the block's tiles. `load` calls `prefetch_next`
  // once, shortly before its end: sooner balances the blocks worse, and later exposes the atomic's latency.
  // If tiles wait for earlier ones, there must be a `tile_counter`, however few the tiles. Even first tiles
  // then come from it, so that none waits for an unstarted block, which CUDA does not promise to start.
  template <bool kTilesWait = false, class TileAt, class Load>
  FMHA_DEVICE void produce(TileAt tile_at, u32* tile_counter, Load load) {
    const int assigned = kTilesWait ? 0 : ptx::block_count();
    int fetched = kTilesWait ? ptx::fetch_and_increment(tile_counter) : ptx::block_index() - assigned;
    while (true) {
      const int index = ptx::uniform(fetched) + assigned;
      const WorkTile work = uniform(tile_at(index));
      pipeline_.fill([&](WorkTile& stage, ptx::Mbarrier& full) { stage = work, full.arrive(); });
      if (!work.exists()) return;
      load(work, [&] { fetched = tile_counter ? ptx::fetch_and_increment(tile_counter) : index; });
    }
  }

  // Consumer.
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
