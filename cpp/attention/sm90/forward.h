// The forward kernel for Hopper; docs/internals/forward-kernel.md explains its schedule.
#pragma once

#include "attention/sm90/bias.h"
#include "attention/sm90/config.h"
#include "attention/softmax/softmax.h"
#include "tile/epilogue_staging.h"
#include "tile/tile_scheduler.h"
#include "tile/warp_specialization.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

template <Sm90ForwardConfig kConfig>
class ForwardSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = kConfig.consumers, kBlockKeys = kConfig.block_keys;
  static constexpr int kTileQueries = kConfig.tile_queries();
  static constexpr int kKeyChunks = ceil_div(kConfig.head_dim, kConfig.key_chunk_dim),
                       kSlices = kConfig.slices();
  static constexpr bool kStagesOutput = kConfig.staging_columns > 0;

  using QueryTile = SharedTile<kType, fragment::kWarpgroupRows, kKeyChunks * kConfig.key_chunk_dim>;
  using KeyTile = SharedTile<kType, kBlockKeys, kConfig.key_chunk_dim>;
  using ValueTile = SharedTile<kType, kBlockKeys, kConfig.slice_dim>;
  using QueryPipeline = Pipeline<QueryTile, kConfig.query_stages>;
  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Biases = BiasPipeline<Frag, kTileQueries>;
  using Softmax = OnlineSoftmax<kType, Frag>;
  using Output = Accumulator<ValueTile::kColumns>;

  // Each consumer has its own Q pipeline, so that its next tile need not wait for the other consumers.
  struct Storage {
    QueryTile queries[kConsumers][kConfig.query_stages];
    KeyTile keys[kConfig.key_stages];
    ValueTile values[kConfig.value_stages];
    // The bias and the staging buffers, in the kernels that have them. An array cannot be empty.
    char optional[Biases::kBytes + swizzle::tile_bytes(kTileQueries, kConfig.staging_columns) + 16];
    PipelineBarriers<kConfig.query_stages> query_barriers[kConsumers];
    PipelineBarriers<kConfig.key_stages> key_barriers;
    PipelineBarriers<kConfig.value_stages> value_barriers;
    typename Biases::Barriers bias_barriers;
    TileScheduler::Storage scheduler;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90ForwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    ForwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    run_warp_specialized<kConsumers>([&] { self.init(); }, [&] { self.produce(); },
                                     [&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE ForwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        scheduler_(shared.scheduler),
        pipeline_k_(shared.keys, shared.key_barriers),
        pipeline_v_(shared.values, shared.value_barriers),
        pipeline_bias_(shared.optional, shared.bias_barriers) {}

  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    for (auto& barriers : shared_.query_barriers) barriers.init(kWarpgroupWarps);
    shared_.key_barriers.init(kWarps);
    shared_.value_barriers.init(kWarps);
    shared_.bias_barriers.init(kWarps);
    shared_.scheduler.barriers.init(kWarps);
  }

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures>({query_tile(work), work.head, work.batch}, kTileQueries, kBlockKeys);
  }

  // The schedule has a tile for each slice of the output's columns. Each of them computes the scores again.
  static FMHA_DEVICE int query_tile(WorkTile work) { return floor_div(work.tile, kSlices); }
  static FMHA_DEVICE int first_column(WorkTile work) { return u32(work.tile) % kSlices * kConfig.slice_dim; }

  FMHA_DEVICE QueryPipeline pipeline_q_of(int consumer, PipelineState<kConfig.query_stages> state = {}) {
    return {shared_.queries[consumer], shared_.query_barriers[consumer], state};
  }

  // K/V blocks go from last to first. A causal mask cuts the last, and the first one visited must compute the
  // row max anyway, so only one block takes the slow path.
  FMHA_DEVICE void produce() {
    PipelineState<kConfig.query_stages> q_state;
    scheduler_.produce(
        [&](int index) { return job_.schedule.at(index); }, params_.tile_counter,
        [&](WorkTile work, auto prefetch_next) {
          const auto blocks = blocks_of(work);
          const Span positions = blocks.positions;
          const auto key_rows = [&](const BatchMap& batches) {
            return MapRows::of<kFeatures.bounds>(batches.of_operand<kFeatures.sharing>(work.batch),
                                                 job_.key_extents, job_.band_of<kFeatures>(work).columns);
          };
          const MapRows keys = key_rows(job_.key_batches), values = key_rows(job_.value_batches);
          const int query_batch = job_.query_batches.of_operand<kFeatures.sharing>(work.batch);
          const int key_head = job_.key_head(work),
                    bias_matrix = Biases::matrix(job_.extras, work.batch, work.head);
          const auto first_query = [&](int consumer) {
            return query_tile(work) * kTileQueries + consumer * fragment::kWarpgroupRows;
          };
          if constexpr (kConfig.query_stages == 1 && !kConfig.queries_in_registers) {
#pragma unroll
            for (int i = 0; i < kConsumers; ++i)
              QueryTile::prefetch(params_.query, query_batch, first_query(i), work.head);
          }
#pragma unroll 1
          for (int position = positions.end - 1; position >= positions.begin; --position) {
            if (position == positions.begin) prefetch_next();
            const int block = blocks.at(position).index, first_key = block * kBlockKeys + keys.shift;
#pragma unroll
            for (int chunk = 0; chunk < kKeyChunks; ++chunk)
              pipeline_k_.load(params_.key, keys.batch, first_key, keys.head(key_head),
                               chunk * kConfig.key_chunk_dim);
            if (position == positions.end - 1) {
#pragma unroll
              for (int i = 0; i < kConsumers; ++i) {
                pipeline_q_of(i, q_state).load(params_.query, query_batch, first_query(i), work.head);
              }
              q_state.advance();
            }
            pipeline_bias_.load(params_.bias, bias_matrix, query_tile(work), block);
            pipeline_v_.load(params_.value, values.batch, first_key, values.head(key_head),
                             first_column(work));
          }
        });
  }

  // In each ping-pong turn a consumer starts two GEMMs: this block's P @ V, and the next block's Q @ K^T. The
  // next block may be the next tile's first, so the tensor cores do not drain between tiles.
  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const PingPong<kConsumers> ping_pong(consumer);
    QueryPipeline pipeline_q = pipeline_q_of(consumer);
    FragmentA<kType, QueryTile::kColumns> Q;
    typename Softmax::Scores acc_S;
    typename Softmax::Weights P;
    Output acc_O{};  // Left uninitialised, it makes NVRTC 12.8 serialise the wgmmas.

    const auto wait_for_Q = [&] {
      const QueryTile& tile = pipeline_q.wait();
      if constexpr (kConfig.queries_in_registers) {
        tile.read(Q, (warp & 3) * fragment::kWarpRows);
        fence_operand(Q);
        ptx::fence_async_proxy_as_warp();
      }
    };
    const auto start_QK = [&](const KeyTile& keys, int chunk) {
      if constexpr (kConfig.queries_in_registers) {
        start_mma(acc_S, Q, keys.view().transposed());
      } else {
        start_mma(acc_S,
                  pipeline_q.current().view().template columns<KeyTile::kColumns>(chunk * KeyTile::kColumns),
                  keys.view().transposed(), chunk > 0);
      }
    };
    // A wide head's K block comes in chunks of columns, each of which is refilled as soon as it has been
    // used.
    const auto start_other_chunks = [&](bool exists) {
#pragma unroll 1  // Or ptxas keeps all of Q's descriptors in registers.
      for (int chunk = 1; chunk < kKeyChunks; ++chunk) {
        if (exists) pipeline_k_.wait_for_next();
        start_QK(pipeline_k_.next(), chunk);
        wait_for_mma<1>();
        if (exists) pipeline_k_.release();
      }
    };
    const auto start_PV_and_QK = [&](bool accumulate, bool exists) {
      const auto values = pipeline_v_.wait().view();
      ping_pong.wait();
      start_mma(acc_O, P, values, accumulate);
      start_QK(pipeline_k_.current(), 0);
      if constexpr (kKeyChunks == 1) ping_pong.signal_next();
      wait_for_mma<1>(acc_O);
      pipeline_v_.release();
      if constexpr (kKeyChunks > 1) start_other_chunks(exists), ping_pong.signal_next();
    };

    WorkTile work = scheduler_.receive();
    wait_for_Q();
    start_QK(pipeline_k_.wait(), 0), start_other_chunks(true);
    wait_for_mma<0>(acc_S);

    while (work.exists()) {
      const auto blocks = blocks_of(work);
      const Span positions = blocks.positions;
      const int first_row = query_tile(work) * kTileQueries + warp * fragment::kWarpRows;
      Softmax softmax({job_.extras, work.batch, work.head, first_row}, job_.band_of<kFeatures>(work),
                      job_.extras.scale_of<kFeatures>(work.batch, job_.scale));
      const auto release_QK = [&](int position) {
        pipeline_k_.release();
        if (position == (kConfig.queries_in_registers ? positions.end - 1 : positions.begin))
          pipeline_q.release();
      };

      softmax.load_ahead(blocks.at(positions.end - 1));
      release_QK(positions.end - 1);
      const auto first = softmax.prepare(blocks.at(positions.end - 1));
      softmax.add_first(acc_S, first, P, pipeline_bias_.take(warp));
#pragma unroll 1
      for (int position = positions.end - 2; position >= positions.begin; --position) {
        const Block block = blocks.at(position);
        softmax.load_ahead(block);
        pipeline_k_.wait();
        start_PV_and_QK(position != positions.end - 2, true);
        const auto prepared = softmax.prepare(block);
        const auto bias = pipeline_bias_.take(warp);
        wait_for_mma<0>(acc_S);
        release_QK(position);
        softmax.add(acc_S, prepared, P, acc_O, bias);
      }

      // After the last tile, S is of stale data and unused: ptxas would serialise a conditional wgmma.
      const WorkTile next = scheduler_.receive();
      if (next.exists()) wait_for_Q(), pipeline_k_.wait();
      start_PV_and_QK(positions.size() > 1, next.exists());
      epilogue(warp, work, first_row, softmax, acc_O);
      wait_for_mma<0>(acc_S);
      work = next;
    }
    wait_for_staging();
  }

  FMHA_DEVICE void epilogue(int warp, WorkTile work, int first_row, const Softmax& softmax,
                            const Output& acc_O) const {
    float normalisers[2];
    softmax.finalize(normalisers, job_.lse);
    const auto rows_of = [&](void* array) {
      return GlobalRows<Element<kType>, kConfig.value_dim>(array, job_.output_extents, work.batch, first_row,
                                                           work.head);
    };
    if constexpr (kStagesOutput) {
      auto* staging =
          reinterpret_cast<OutputStaging<kType, kConfig.staging_columns>*>(shared_.optional + Biases::kBytes);
      staging[warp].store(params_.output_map, work.batch, first_row, work.head, acc_O, normalisers);
    } else {
      store<kType>(rows_of(params_.output), first_column(work), acc_O, normalisers);
    }
    if (kFeatures.dropout && params_.unscaled_output)
      softmax.store_unscaled(rows_of(params_.unscaled_output), first_column(work), acc_O, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  Storage& shared_;
  TileScheduler scheduler_;
  Pipeline<KeyTile, kConfig.key_stages> pipeline_k_;
  Pipeline<ValueTile, kConfig.value_stages> pipeline_v_;
  Biases pipeline_bias_;
};

}  // namespace fmha
