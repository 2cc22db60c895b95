// The pipelines of the kernels that keep Q stationary and stream K and V, and the order of their loads.
#pragma once

#include "attention/sm90/config.h"
#include "tile/tf32_operands.h"
#include "tile/tile_scheduler.h"
#include "tile/warp_specialization.h"

namespace fmha {

// A tile's blocks, and a function for each of its loads.
template <class Blocks, class PrefetchQ, class LoadQ, class LoadK, class LoadBiasAndV>
struct TileLoads {
  Blocks blocks;
  PrefetchQ prefetch_q;     // (consumer)
  LoadQ q;                  // (pipeline, consumer)
  LoadK k;                  // (block)
  LoadBiasAndV bias_and_v;  // (block)
};

// Fills a stage with a consumer's rows of Q. The map's box has its queries, and their packed heads.
template <Features kFeatures, class Queries, int kStages>
FMHA_DEVICE void load_queries(Pipeline<Queries, kStages>& pipeline, const TensorMap& map,
                              const ForwardJob& job, WorkTile work, int first_query) {
  constexpr int kHeads = kFeatures.packed_gqa_heads;
  const int batch = job.query_batches.of_operand<kFeatures.sharing>(work.batch);
  pipeline.fill([&](Queries& tile, ptx::Mbarrier& full) {
    full.arrive_expect_tx(Queries::kBytes / Queries::kHeight * consumer_queries(kFeatures) * kHeads);
    tile.load(map, batch, first_query, work.head * kHeads, full);
  });
}

// One lane loads each stage of K and V. With a Gather in its place, all the producer's warpgroup does.
struct TmaLoader {
  static constexpr int kArrivals = 1;
  static FMHA_CONSTEXPR int registers(int consumers) { return sm90::producer_registers(consumers); }
};

// Each consumer has its own Q pipeline, so that its next tile need not wait for the other consumers. In TF32,
// the producer's last two warps pass V on through kTransposedStages.
template <int kConsumers, class Queries, int kQueryStages, class Keys, int kKeyStages, class Values,
          int kValueStages, class Biases, class Loader = TmaLoader, int kTransposedStages = 0>
class ForwardPipelines {
  static constexpr bool kGathers = Loader::kArrivals > 1;
  static constexpr int kHelpers = kGathers ? kWarpgroupWarps - 1 : 1,
                       kTransposers = kTransposedStages ? 2 : 0;
  using Transposed = TransposedTile<Values::kHeight, Values::kColumns>;
  using TransposedTiles = Transposed[greatest(kTransposedStages, 1)];

 public:
  using QueryPipeline = Pipeline<Queries, kQueryStages>;

  struct Tiles {
    Queries queries[kConsumers][kQueryStages];
    Keys keys[kKeyStages];
    Values values[kValueStages];
  };

  struct Barriers {
    PipelineBarriers<kQueryStages> queries[kConsumers];
    PipelineBarriers<kKeyStages> keys;
    PipelineBarriers<kValueStages> values;
    typename Biases::Barriers bias;
    TileScheduler::Storage scheduler;
    PipelineBarriers<greatest(kTransposedStages, 1)> transposed;

    FMHA_DEVICE void init() {
      constexpr int kWarps = kConsumers * kWarpgroupWarps;
      for (auto& barriers : queries) barriers.init(kWarpgroupWarps);
      keys.init(kWarps, Loader::kArrivals),
          values.init(kTransposers ? kTransposers : kWarps, Loader::kArrivals), bias.init(kWarps);
      scheduler.barriers.init(kWarps + kHelpers + kTransposers);
      if constexpr (kTransposers > 0) transposed.init(kWarps, kTransposers);
    }
  };

  // The bias's tiles and then the transposed ones are at `optional`.
  FMHA_DEVICE ForwardPipelines(Tiles& tiles, char* optional, Barriers& barriers)
      : scheduler(barriers.scheduler),
        k(tiles.keys, barriers.keys),
        v(tiles.values, barriers.values),
        bias(optional, barriers.bias),
        transposed_(*reinterpret_cast<TransposedTiles*>(optional + Biases::kBytes), barriers.transposed),
        tiles_(tiles),
        barriers_(barriers) {}

  FMHA_DEVICE QueryPipeline q_of(int consumer) const {
    return {tiles_.queries[consumer], barriers_.queries[consumer], loaded_queries_};
  }

  // V as the consumers get it.
  FMHA_DEVICE auto& values() {
    if constexpr (kTransposers > 0) {
      return transposed_;
    } else {
      return v;
    }
  }

  // Gives each warp of the thread block its role. `loads_of(work)` gives TileLoads.
  template <bool kQueriesInRegisters, class TileAt, class LoadsOf, class Consume>
  FMHA_DEVICE void run(TileAt tile_at, u32* tile_counter, LoadsOf loads_of, Consume consume) {
    // A transposing warp has 16 words in flight.
    constexpr int kRegisters = kTransposers && kConsumers == 2 ? 40 : Loader::registers(kConsumers);
    run_warp_specialized<kConsumers, kRegisters>(
        [&] { barriers_.init(); },
        [&] { load_queries_and_keys<kQueriesInRegisters>(tile_at, tile_counter, loads_of); }, consume,
        [&](int helper) {
          if (helper < kHelpers) load_biases_and_values(loads_of);
          if constexpr (kTransposers > 0) {
            if (helper >= kHelpers) transpose_values(loads_of, helper - kHelpers);
          }
        });
  }

  TileScheduler scheduler;
  Pipeline<Keys, kKeyStages> k;
  Pipeline<Values, kValueStages> v;
  Biases bias;

 private:
  // K/V blocks go from last to first. A causal mask cuts the last, and the first one visited must compute the
  // row max anyway, so only one block takes the slow path.
  template <bool kQueriesInRegisters, class TileAt, class LoadsOf>
  FMHA_DEVICE void load_queries_and_keys(TileAt tile_at, u32* tile_counter, LoadsOf loads_of) {
    // While the tile before still runs. Otherwise K would wait behind Q.
    constexpr bool kQueryStageIsFree = kQueriesInRegisters || kQueryStages > 1;
    const auto load_tile = [&](WorkTile work, auto prefetch_next) {
      const auto loads = loads_of(work);
      const Span positions = loads.blocks.positions;
      const auto load_queries = [&] {
#pragma unroll
        for (int i = 0; i < kConsumers; ++i) loads.q(q_of(i), i);
        loaded_queries_.advance();
      };
      if constexpr (kQueryStageIsFree) {
        load_queries();
      } else {
#pragma unroll
        for (int i = 0; i < kConsumers; ++i) loads.prefetch_q(i);
      }
#pragma unroll 1
      for (int position = positions.end - 1; position >= positions.begin; --position) {
        if (position == positions.begin) prefetch_next();
        loads.k(loads.blocks.at(position));
        if (!kQueryStageIsFree && position == positions.end - 1) load_queries();
        if constexpr (kGathers) loads.bias_and_v(loads.blocks.at(position));
      }
    };
    scheduler.produce(tile_at, tile_counter, load_tile);
    if constexpr (kGathers) ptx::cp_async_commit_and_wait();
  }

  // For a helper warp. If the producer waited for V's stages, it would start the next tile too late.
  template <class LoadsOf>
  FMHA_DEVICE void load_biases_and_values(LoadsOf loads_of) {
    for (WorkTile work = scheduler.receive(); work.exists(); work = scheduler.receive()) {
      const auto loads = loads_of(work);
      const Span positions = loads.blocks.positions;
#pragma unroll 1
      for (int position = positions.end - 1; position >= positions.begin; --position) {
        if constexpr (kGathers) loads.k(loads.blocks.at(position));
        loads.bias_and_v(loads.blocks.at(position));
      }
    }
    if constexpr (kGathers) ptx::cp_async_commit_and_wait();
  }

  template <class LoadsOf>
  FMHA_DEVICE void transpose_values(LoadsOf loads_of, int warp) {
    for (WorkTile work = scheduler.receive(); work.exists(); work = scheduler.receive()) {
#pragma unroll 1
      for (int left = loads_of(work).blocks.positions.size(); left > 0; --left)
        transpose_next<kTransposers>(v, transposed_, warp);
    }
  }

  Pipeline<Transposed, greatest(kTransposedStages, 1)> transposed_;
  Tiles& tiles_;
  Barriers& barriers_;
  PipelineState<kQueryStages> loaded_queries_;
};

}  // namespace fmha
