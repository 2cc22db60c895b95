// The tangent kernel for Hopper. It has the forward kernel's schedule; see docs/internals/tangent-kernel.md.
#pragma once

#include "attention/sm90/bias.h"
#include "attention/sm90/forward_pipelines.h"
#include "attention/sm90/tangent_config.h"
#include "attention/tangent/online_tangent.h"
#include "tile/epilogue_staging.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// A pipeline's stage: a tile of an operand, and the same tile of its tangent if it has one.
template <class Tile, bool kHasTangent>
struct DualTile {
  static constexpr int kHeight = Tile::kHeight, kColumns = Tile::kColumns;

  Tile of[1 + kHasTangent];

  template <int kStages>
  static FMHA_DEVICE void load(Pipeline<DualTile, kStages>& pipeline, const TensorMap (&maps)[2],
                               const MapRows (&rows)[2], int row, int head) {
    pipeline.fill([&](DualTile& stage, ptx::Mbarrier& full) {
      full.arrive_expect_tx((1 + kHasTangent) * Tile::kBytes);
#pragma unroll
      for (int i = 0; i <= kHasTangent; ++i)
        stage.of[i].load(maps[i], rows[i].batch, row + rows[i].shift, rows[i].head(head), full);
    });
  }
};

template <Sm90TangentConfig kConfig>
class TangentSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr bool kHasDq = kConfig.tangents.query, kHasDk = kConfig.tangents.key,
                        kHasDv = kConfig.tangents.value;
  static constexpr int kConsumers = kConfig.kConsumers, kTileQueries = kConfig.kTileQueries;
  static constexpr int kBlockKeys = kConfig.block_keys, kStages = kConfig.stages;
  static constexpr int kScoreGemms = kConfig.tangents.score_gemms();

  using QueryTile = SharedTile<kType, fragment::kWarpgroupRows, kConfig.head_dim>;
  using ValueTile = SharedTile<kType, kBlockKeys, kConfig.value_dim>;
  using Queries = DualTile<QueryTile, kHasDq>;
  using Keys = DualTile<SharedTile<kType, kBlockKeys, kConfig.head_dim>, kHasDk>;
  using Values = DualTile<ValueTile, kHasDv>;
  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Biases = BiasPipeline<Frag, kTileQueries>;
  using Pipelines = ForwardPipelines<kConsumers, Queries, 1, Keys, kStages, Values, kStages, Biases>;
  using Softmax = OnlineTangent<kType, Frag, kConfig.tangents, ValueTile::kColumns>;

  struct Storage {
    typename Pipelines::Tiles tiles;
    OutputStaging<kType, swizzle::kSlabColumns> staging[kConsumers * kWarpgroupWarps];
    char biases[Biases::kBytes + 16];  // An array cannot be empty.
    typename Pipelines::Barriers barriers;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90TangentParams;

  static FMHA_DEVICE void run(const Params& params) {
    TangentSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    self.pipelines_.template run<kConfig.queries_in_registers>(
        [&](int index) { return self.job_.schedule.at(index); }, self.job_.tile_counter,
        [&](WorkTile work) { return self.loads_of(work); }, [&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE TangentSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job.primal),
        shared_(shared),
        pipelines_(shared.tiles, shared.biases, shared.barriers) {}

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures>(work, kTileQueries, kBlockKeys);
  }

  FMHA_DEVICE auto loads_of(WorkTile work) {
    const auto query_rows = [&](const BatchMap& batches) {
      return MapRows::of<false>(batches.of_operand<kFeatures.sharing>(work.batch), job_.query_extents, 0);
    };
    const auto key_rows = [&](const BatchMap& batches) {
      return MapRows::of<kFeatures.bounds>(batches.of_operand<kFeatures.sharing>(work.batch),
                                           job_.key_extents, job_.band_of<kFeatures>(work).columns);
    };
    const MapRows queries[] = {query_rows(job_.query_batches), query_rows(params_.job.d_query_batches)},
                  keys[] = {key_rows(job_.key_batches), key_rows(params_.job.d_key_batches)},
                  values[] = {key_rows(job_.value_batches), key_rows(params_.job.d_value_batches)};
    const int key_head = job_.key_head(work),
              bias_matrix = Biases::matrix(job_.extras, work.batch, work.head);
    const auto first_query = [=](int consumer) {
      return work.tile * kTileQueries + consumer * fragment::kWarpgroupRows;
    };
    return TileLoads{blocks_of(work),
                     [=, this](int consumer) {
#pragma unroll
                       for (int i = 0; i <= kHasDq; ++i)
                         QueryTile::prefetch(params_.query[i], queries[i].batch, first_query(consumer),
                                             work.head);
                     },
                     [=, this](auto pipeline, int consumer) {
                       Queries::load(pipeline, params_.query, queries, first_query(consumer), work.head);
                     },
                     [=, this](Block block) {
                       Keys::load(pipelines_.k, params_.key, keys, block.index * kBlockKeys, key_head);
                     },
                     [=, this](Block block) {
                       pipelines_.bias.load(params_.bias, bias_matrix, work.tile, block.index);
                       Values::load(pipelines_.v, params_.value, values, block.index * kBlockKeys, key_head);
                     }};
  }

  // In each ping-pong turn a consumer starts this block's GEMMs with V and dV, and then the next block's with
  // K and dK. The next block may be the next tile's first.
  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const PingPong<kConsumers> ping_pong(consumer);
    auto pipeline_q = pipelines_.q_of(consumer);
    FragmentA<kType, QueryTile::kColumns> Q[1 + kHasDq];
    typename Softmax::Scores acc_S, acc_dS;
    typename Softmax::Weights P, dP;
    typename Softmax::Output acc_O{}, acc_dO{};
    decltype(QueryTile{}.view()) Q_views[1 + kHasDq];

    const auto locate_Q = [&] {
      if constexpr (!kConfig.queries_in_registers) {
        const u32 first = pipeline_q.current().of[0].view().opaque().address_over_16;
#pragma unroll
        for (int i = 0; i <= kHasDq; ++i) Q_views[i] = {first + i * QueryTile::kBytes / 16};
      }
    };
    // The release of Q needs a proxy fence. The first tile has its own, and the others the epilogue's.
    const auto wait_for_Q = [&] {
      const Queries& stage = pipeline_q.wait();
      if constexpr (kConfig.queries_in_registers) {
#pragma unroll
        for (int i = 0; i <= kHasDq; ++i) {
          stage.of[i].read(Q[i], (warp & 3) * fragment::kWarpRows);
          fence_operand(Q[i]);
        }
      }
    };
    // `query` and `key` are 1 for the tangent.
    const auto start_QK = [&](typename Softmax::Scores& acc, int query, int key, bool accumulate) {
      const auto keys = pipelines_.k.current().of[key].view().transposed();
      if constexpr (kConfig.queries_in_registers) {
        start_mma(acc, Q[query], keys, accumulate);
      } else {
        start_mma(acc, Q_views[query], keys, accumulate);
      }
    };
    const auto start_scores = [&] {
      start_QK(acc_S, 0, 0, false);
      if constexpr (kHasDq) start_QK(acc_dS, 1, 0, false);
      if constexpr (kHasDk) start_QK(acc_dS, 0, 1, kHasDq);
    };
    const auto wait_for_scores = [&] {
      wait_for_mma<0>(acc_S);
      if constexpr (kScoreGemms > 1) fence_operand(acc_dS);
    };
    const auto take_turn = [&](bool accumulate) {
      locate_Q();
      const Values& values = pipelines_.v.wait();
      ping_pong.wait();
      start_mma(acc_O, P, values.of[0].view(), accumulate);
      start_mma(acc_dO, dP, values.of[0].view(), accumulate);
      if constexpr (kHasDv) start_mma(acc_dO, P, values.of[1].view(), true);
      start_scores();
      ping_pong.signal_next();
      wait_for_mma<kScoreGemms>(acc_O, acc_dO);
      pipelines_.v.release();
    };

    WorkTile work = pipelines_.scheduler.receive();
    wait_for_Q();
    pipelines_.k.wait();
    locate_Q();
    start_scores();
    if constexpr (kConfig.queries_in_registers) ptx::fence_async_proxy_as_warp();
    wait_for_scores();

    while (work.exists()) {
      const auto blocks = blocks_of(work);
      const Span positions = blocks.positions;
      const int first_row = work.tile * kTileQueries + warp * fragment::kWarpRows;
      Softmax softmax(params_.job, work, first_row, job_.band_of<kFeatures>(work));
      const auto release_QK = [&](int position) {
        pipelines_.k.release();
        if (position == (kConfig.queries_in_registers ? positions.end - 1 : positions.begin))
          pipeline_q.release();
      };

      softmax.load_ahead(blocks.at(positions.end - 1));
      release_QK(positions.end - 1);
      softmax.add_first(acc_S, acc_dS, blocks.at(positions.end - 1), P, dP, pipelines_.bias.take(warp));
#pragma unroll 1
      for (int position = positions.end - 2; position >= positions.begin; --position) {
        const Block block = blocks.at(position);
        softmax.load_ahead(block);
        pipelines_.k.wait();
        take_turn(position != positions.end - 2);
        const auto bias = pipelines_.bias.take(warp);
        wait_for_scores();
        release_QK(position);
        softmax.add(acc_S, acc_dS, block, P, dP, acc_O, acc_dO, bias);
      }

      // After the last tile, the scores are of stale data and unused, as in the forward kernel.
      const WorkTile next = pipelines_.scheduler.receive();
      if (next.exists()) wait_for_Q(), pipelines_.k.wait();
      take_turn(positions.size() > 1);
      float normalisers[2];
      const auto d_output = softmax.finalize(acc_O, acc_dO, normalisers, job_.lse);
      shared_.staging[warp].store(params_.d_output, work.batch, first_row, work.head, d_output, normalisers);
      wait_for_scores();
      work = next;
    }
    wait_for_staging();
  }

  const Params& params_;
  const ForwardJob& job_;
  Storage& shared_;
  Pipelines pipelines_;
};

}  // namespace fmha
