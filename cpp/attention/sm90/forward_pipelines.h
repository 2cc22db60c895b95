// The pipelines of the kernels that keep Q stationary and stream K and V, and the order of their loads.
#pragma once

#include "tile/tile_scheduler.h"

namespace fmha {

// Each consumer has its own Q pipeline, so that its next tile need not wait for the other consumers.
template <int kConsumers, class Queries, int kQueryStages, class Keys, int kKeyStages, class Values,
          int kValueStages, class Biases>
class ForwardPipelines {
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

    FMHA_DEVICE void init() {
      constexpr int kWarps = kConsumers * kWarpgroupWarps;
      for (auto& barriers : queries) barriers.init(kWarpgroupWarps);
      keys.init(kWarps), values.init(kWarps), bias.init(kWarps), scheduler.barriers.init(kWarps);
    }
  };

  FMHA_DEVICE ForwardPipelines(Tiles& tiles, char* bias_tiles, Barriers& barriers)
      : scheduler(barriers.scheduler),
        k(tiles.keys, barriers.keys),
        v(tiles.values, barriers.values),
        bias(bias_tiles, barriers.bias),
        tiles_(tiles),
        barriers_(barriers) {}

  FMHA_DEVICE QueryPipeline q_of(int consumer) const {
    return {tiles_.queries[consumer], barriers_.queries[consumer], loaded_queries_};
  }

  // For the producer. K/V blocks go from last to first. A causal mask cuts the last, and the first one
  // visited must compute the row max anyway, so only one block takes the slow path.
  template <class Blocks, class PrefetchNext, class LoadK, class LoadQ, class LoadBiasAndV>
  FMHA_DEVICE void load_tile(Blocks blocks, PrefetchNext prefetch_next, LoadK load_k, LoadQ load_q,
                             LoadBiasAndV load_bias_and_v) {
    const Span positions = blocks.positions;
#pragma unroll 1
    for (int position = positions.end - 1; position >= positions.begin; --position) {
      if (position == positions.begin) prefetch_next();
      const int block = blocks.at(position).index;
      load_k(block);
      if (position == positions.end - 1) {
#pragma unroll
        for (int i = 0; i < kConsumers; ++i) load_q(q_of(i), i);
        loaded_queries_.advance();
      }
      load_bias_and_v(block);
    }
  }

  TileScheduler scheduler;
  Pipeline<Keys, kKeyStages> k;
  Pipeline<Values, kValueStages> v;
  Biases bias;

 private:
  Tiles& tiles_;
  Barriers& barriers_;
  PipelineState<kQueryStages> loaded_queries_;
};

}  // namespace fmha
