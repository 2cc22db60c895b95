// The backward kernel for Hopper; docs/internals/backward-kernel.md explains its passes and its schedule.
#pragma once

#include "attention/sm90/bias.h"
#include "attention/sm90/centered_keys.h"
#include "attention/sm90/config.h"
#include "attention/sm90/dq_accumulator.h"
#include "attention/softmax/row_sums.h"
#include "attention/softmax/statistics.h"
#include "tile/tile_scheduler.h"
#include "tile/warp_specialization.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// Scores always have the held side as their rows. So the weights and the score gradients are left operands
// straight from registers, and the held side's gradients stay in registers for the whole walk.
template <Sm90BackwardConfig kConfig>
class BackwardSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers,
                       kStationaryRows = Sm90BackwardConfig::kStationaryRows;
  static constexpr int kBlockRows = kConfig.block_rows;
  static constexpr bool kKvStationary = kPass.kv_stationary(), kAccumulatesDq = kPass.accumulates_dq();
  static constexpr bool kNeedsScoreGradient = kPass.needs_score_gradient();
  static constexpr bool kGivesScoreSide = kPass.gives_qk_gradient(), kGivesValues = kPass.value_gradient,
                        kGivesShift = kPass.gives_shift_gradient();
  static constexpr bool kCentersTile = kConfig.centers_tile(),
                        kCentersRows = kFeatures.centers_keys && !kKvStationary;
  // Each consumer's sums in order take an assistant. The others center the keys.
  static constexpr int kAdders = kPass.in_order * kConsumers,
                       kCenterers = kCentersTile * (kAssistants - kAdders);

  using StationaryQkTile = SharedTile<kType, kStationaryRows, kConfig.head_dim>;
  using StationaryVdoTile = SharedTile<kType, kStationaryRows, kConfig.value_dim>;
  using StreamedQkTile = SharedTile<kType, kBlockRows, kConfig.head_dim>;
  using StreamedVdoTile = SharedTile<kType, kBlockRows, kConfig.value_dim>;
  using WarpScores = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;
  using Biases = BiasPipeline<WarpScores, kStationaryRows>;
  using Centered = CenteredKeys<StationaryQkTile, kType, kStationaryRows, kConfig.head_dim, kCenterers>;
  using Center = KeyCenter<kType, kConfig.head_dim>;

  struct Storage {
    StationaryQkTile stationary_qk[kConfig.stationary_qk_stages];
    StreamedQkTile streamed_qk[kConfig.kStreamedQkStages];
    StreamedVdoTile streamed_vdo[kConfig.streamed_vdo_stages];
    // The bias, the held values, the centered keys and the query sums, in the kernels that have them. As
    // members they would take a swizzle period each even when absent. The 16 bytes more are because an array
    // cannot be empty.
    static constexpr int kCenteredAt = Biases::kBytes + kNeedsScoreGradient * sizeof(StationaryVdoTile),
                         kQuerySumsAt = kCenteredAt + kCentersTile * sizeof(StationaryQkTile);
    char optional[kQuerySumsAt + kAccumulatesDq * sizeof(typename DqAccumulator<kConfig>::Storage) + 16];
    ColumnStatistics<kBlockRows> statistics[kConfig.kStreamedQkStages];
    PipelineBarriers<kConfig.stationary_qk_stages> stationary_qk_barriers;
    PipelineBarriers<1> stationary_vdo_barriers;
    PipelineBarriers<kConfig.kStreamedQkStages> streamed_qk_barriers;
    PipelineBarriers<kConfig.streamed_vdo_stages> streamed_vdo_barriers;
    typename DqAccumulator<kConfig>::Barriers dq_accum_barriers;
    typename Biases::Barriers bias_barriers;
    typename Centered::Barriers centered_barriers;
    TileScheduler::Storage queue;

    FMHA_DEVICE auto& stationary_vdo() {
      return reinterpret_cast<StationaryVdoTile(&)[1]>(optional[Biases::kBytes]);
    }
    FMHA_DEVICE auto& centered_keys() { return reinterpret_cast<StationaryQkTile&>(optional[kCenteredAt]); }
    FMHA_DEVICE auto& dq_accum() {
      return reinterpret_cast<typename DqAccumulator<kConfig>::Storage&>(optional[kQuerySumsAt]);
    }
  };
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());

  struct SideRows {
    MapRows score, value;

    FMHA_DEVICE SideRows(const SideBatches& batches, int batch, int rows, int heads, int length)
        : score(MapRows::of<kFeatures.bounds>(batches.score.of_operand<kFeatures.sharing>(batch), rows, heads,
                                              length)),
          value(MapRows::of<kFeatures.bounds>(batches.value.of_operand<kFeatures.sharing>(batch), rows, heads,
                                              length)) {}
  };

  struct Gradients {
    Accumulator<StationaryQkTile::kColumns> score_side;
    Accumulator<StationaryVdoTile::kColumns> values;
    RowSums<kType, WarpScores> rows;
  };

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    BackwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    run_warp_specialized<kConsumers>([&] { self.init(); }, [&] { self.produce(); },
                                     [&](int warp) { self.consume(warp); },
                                     [&](int assistant) { self.assist(assistant); });
  }

 private:
  FMHA_DEVICE BackwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        queue_(shared.queue),
        stationary_qk_(shared.stationary_qk, shared.stationary_qk_barriers),
        stationary_vdo_(shared.stationary_vdo(), shared.stationary_vdo_barriers),
        streamed_qk_(shared.streamed_qk, shared.streamed_qk_barriers),
        streamed_vdo_(shared.streamed_vdo, shared.streamed_vdo_barriers),
        biases_(shared.optional, shared.bias_barriers),
        centered_keys_(shared.centered_keys(), shared.centered_barriers) {}

  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    shared_.stationary_qk_barriers.init(kWarps + kCenterers);
    shared_.stationary_vdo_barriers.init(kWarps);
    shared_.streamed_qk_barriers.init(kWarps);
    shared_.streamed_vdo_barriers.init(kWarps);
    shared_.dq_accum_barriers.init();
    shared_.bias_barriers.init(kWarps);
    if constexpr (kCentersTile) shared_.centered_barriers.init(kWarps);
    shared_.queue.barriers.init(kWarps + kCenterers);
  }

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures, kPass>(work, kStationaryRows, kBlockRows);
  }

  FMHA_DEVICE void produce() {
    queue_.produce<kPass.in_order>(job_.schedule, params_.tile_counter, [&](WorkTile work, auto draw_next) {
      const auto blocks = blocks_of(work);
      const Route route = job_.route_of(kPass, blocks.positions);
      Walk walk = job_.walk_of(kPass, work, blocks.positions);
      if (walk.steps_left <= 1) draw_next();
      if (walk.steps_left == 0) return;
      const Band band = job_.band_of<kFeatures, kPass>(work);
      const SideRows stationary(job_.stationary_batches, work.batch, job_.band.rows, params_.stationary_heads,
                                band.rows);
      const SideRows streamed(job_.streamed_batches, work.batch, job_.band.columns, params_.streamed_heads,
                              band.columns);
      const int stationary_row = work.tile * kStationaryRows + stationary.score.shift,
                stationary_head = job_.stationary_head(kPass, work);
      const int first_head = job_.first_streamed_head(kPass, work);
      const auto load_step = [&] {
        const int block = blocks.at(walk.position).index;
        load_streamed(work.batch, streamed, block * kBlockRows, first_head + walk.member);
        const int matrix =
            job_.extras.bias_layout.matrix<kFeatures>(work.batch, job_.query_head(kPass, work, walk.member));
        biases_.load(params_.bias, matrix, work.tile, block);
      };
      // The held tiles' slots come free late, so the first step's tiles go before them.
      StationaryQkTile::prefetch(params_.stationary_qk, stationary.score.batch, stationary_row,
                                 stationary_head + stationary.score.head_shift);
      if constexpr (kNeedsScoreGradient)
        StationaryVdoTile::prefetch(params_.stationary_vdo, stationary.value.batch, stationary_row,
                                    stationary_head + stationary.value.head_shift);
      load_step();
      if constexpr (kNeedsScoreGradient)
        stationary_vdo_.load(params_.stationary_vdo, stationary.value.batch, stationary_row,
                             stationary_head + stationary.value.head_shift);
      stationary_qk_.load(params_.stationary_qk, stationary.score.batch, stationary_row,
                          stationary_head + stationary.score.head_shift);
#pragma unroll 1
      for (route.advance(walk); walk.steps_left > 0; route.advance(walk)) {
        if (walk.steps_left == 1) draw_next();
        load_step();
      }
    });
  }

  FMHA_DEVICE void load_streamed(int batch, SideRows rows, int row, int head) {
    auto& statistics = shared_.statistics[streamed_qk_.stage()];
    streamed_qk_.fill([&](StreamedQkTile& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(sizeof(tile) + kKvStationary * sizeof(statistics));
      tile.load(params_.streamed_qk, rows.score.batch, row + rows.score.shift, head + rows.score.head_shift,
                full);
      if constexpr (kKvStationary) {
        ptx::load_bytes(&statistics, statistics.source(job_.scratch.statistics_of(batch, head), row),
                        sizeof(statistics), full);
      }
    });
    streamed_vdo_.load(params_.streamed_vdo, rows.value.batch, row + rows.value.shift,
                       head + rows.value.head_shift);
  }

  FMHA_DEVICE void assist(int assistant) {
    assistant < kAdders ? add_in_order(assistant) : center_keys(assistant - kAdders);
  }

  FMHA_DEVICE void center_keys(int writer) {
    if constexpr (kCentersTile) {
      for (WorkTile work = queue_.receive(); work.exists(); work = queue_.receive()) {
        if (job_.walk_of(kPass, work, blocks_of(work).positions).steps_left > 0)
          centered_keys_.write(writer, stationary_qk_, {job_, work.batch, job_.stationary_head(kPass, work)});
      }
    }
  }

  FMHA_DEVICE void add_in_order(int consumer) {
    if constexpr (kPass.in_order) {
      static_assert(!kFeatures.has_block_mask(), "the tiles that visit a block must be consecutive");
      DqAccumulator<kConfig>(shared_.dq_accum(), shared_.dq_accum_barriers, consumer * kWarpgroupWarps)
          .add_in_order(job_.scratch, [&](auto step) {
            return --step.work.tile >= 0 && blocks_of(step.work).positions.contains(step.block);
          });
    }
  }

  FMHA_DEVICE void consume(int warp) {
    const PingPong<kConsumers> ping_pong(floor_div(warp, kWarpgroupWarps));
    large_scores_ = has_large_scores(job_);
    DqAccumulator<kConfig> dq_accum(shared_.dq_accum(), shared_.dq_accum_barriers, warp);
    for (WorkTile work = queue_.receive(); work.exists(); work = queue_.receive()) {
      const int first_row = work.tile * kStationaryRows + warp * fragment::kWarpRows;
      const WarpMask<WarpScores> mask(job_.band_of<kFeatures, kPass>(work),
                                      {first_row, first_row + fragment::kWarpRows});
      RowStatistics row_statistics;
      if constexpr (!kKvStationary)
        row_statistics.load(job_.scratch.statistics_of(work.batch, work.head), first_row);
      const float scale = job_.extras.scale_of<kFeatures>(work.batch, job_.scale);
      Gradients gradients{};

      const auto blocks = blocks_of(work);
      const Route route = job_.route_of(kPass, blocks.positions);
      Walk walk = job_.walk_of(kPass, work, blocks.positions);
      if (walk.steps_left > 0) {
        stationary_qk_.wait();
        if constexpr (kNeedsScoreGradient) stationary_vdo_.wait();
      }
#pragma unroll 1
      for (; walk.steps_left > 0; route.advance(walk)) {
        const WarpScores frag{job_.extras, work.batch, job_.query_head(kPass, work, walk.member), first_row};
        const Block block = blocks.at(walk.position);
        const BlockGradient<kType, WarpScores> chain(job_, frag, block, scale);
        typename DqAccumulator<kConfig>::Share share;
        if constexpr (kKvStationary) {
          step(warp, ping_pong, walk, chain, mask, shared_.statistics[streamed_qk_.stage()], gradients,
               dq_accum, share);
        } else {
          step(warp, ping_pong, walk, chain, mask, row_statistics, gradients, dq_accum, share);
        }
        if constexpr (kAccumulatesDq)
          dq_accum.add_to(job_.scratch, {{work.tile, frag.first_head, work.batch}, block.index}, share);
      }

      if constexpr (kGivesValues) {
        store_gradient<kType, kPass, kConfig.value_dim>(job_.value_gradient, job_, work, first_row, 0,
                                                        gradients.values,
                                                        value_gradient_scale<kFeatures>(job_));
      }
      if constexpr (kCentersRows) {
        gradients.rows.remove_center(Center(job_, work.batch, job_.first_streamed_head(kPass, work)),
                                     gradients.score_side, 0);
      }
      if constexpr (kGivesScoreSide) {
        store_gradient<kType, kPass, kConfig.head_dim>(job_.qk_gradient, job_, work, first_row, 0,
                                                       gradients.score_side, scale);
      }
      if constexpr (kGivesShift) gradients.rows.store(job_, work, first_row);
    }
    if constexpr (kAccumulatesDq) dq_accum.finish();
  }

  template <class Statistics>
  FMHA_DEVICE void step(int warp, const PingPong<kConsumers>& ping_pong, Walk walk,
                        BlockGradient<kType, WarpScores> chain, const WarpMask<WarpScores>& mask,
                        const Statistics& statistics, Gradients& gradients, DqAccumulator<kConfig>& dq_accum,
                        typename DqAccumulator<kConfig>::Share& share) {
    constexpr int kRows = fragment::kWarpgroupRows;
    const int own_row = floor_div(warp, kWarpgroupWarps) * kRows;
    const bool last = walk.steps_left == 1;
    const auto stationary_qk = stationary_qk_.current().view();
    Accumulator<kBlockRows> weights, score_gradients;
    FragmentA<kType, kBlockRows> packed_weights, packed_score_gradients;

    // First turn: the scores, and the gradient of the weights.
    const auto streamed_qk = streamed_qk_.wait().view();
    const auto streamed_vdo = streamed_vdo_.current().view();
    ping_pong.take();
    start_mma(weights, stationary_qk.template rows<kRows>(own_row), streamed_qk.transposed());
    if constexpr (kNeedsScoreGradient) {
      streamed_vdo_.wait();
      start_mma(score_gradients, stationary_vdo_.current().view().template rows<kRows>(own_row),
                streamed_vdo.transposed());
    }
    ping_pong.pass();

    const auto bias = biases_.take(warp);
    wait_for_mma<kNeedsScoreGradient>(weights);
    const auto log_sum_exp = statistics.read(statistics::kLse);
    if (!kAccumulatesDq && last) stationary_qk_.release();
    Accumulator<kBlockRows> products;
    if constexpr (kFeatures.scale_gradient) products = weights;
    chain.recover_weights(weights, log_sum_exp, mask, large_scores_, bias);

    if constexpr (kNeedsScoreGradient) {
      wait_for_mma<0>(score_gradients);
      const auto delta = statistics.read(statistics::kDelta);
      if (last) stationary_vdo_.release();
      if (kCentersTile && last) stationary_qk_.release();
      if constexpr (!kGivesValues) streamed_vdo_.release();
      if constexpr (kGivesShift) {
        streamed_qk_.release();
        gradients.rows.add(chain, score_gradients, weights, products, delta);
      } else {
        chain.pull_back(score_gradients, weights, delta);
        packed_score_gradients.assign(score_gradients);
        if constexpr (kCentersRows) gradients.rows.add_rounded(packed_score_gradients);
        fence_operand(packed_score_gradients);
      }
    } else {
      ptx::fence_async_proxy_as_warp();  // For the statistics.
      streamed_qk_.release();
      chain.drop(weights);
      streamed_vdo_.wait();
    }
    if constexpr (kGivesValues) packed_weights.assign(weights), fence_operand(packed_weights);
    if constexpr (kAccumulatesDq) {
      dq_accum.publish(packed_score_gradients);  // Its fence also serves the statistics.
    } else if constexpr (kKvStationary && kGivesScoreSide) {
      ptx::fence_async_proxy_as_warp();
    }

    // Second turn: the gradients. That of the shift takes no product.
    if constexpr (!kGivesShift) ping_pong.take();
    if constexpr (kGivesValues) start_mma(gradients.values, packed_weights, streamed_vdo, true);
    if constexpr (kGivesScoreSide) start_mma(gradients.score_side, packed_score_gradients, streamed_qk, true);
    if constexpr (!kGivesShift && !kAccumulatesDq) ping_pong.pass();
    if constexpr (kGivesValues) {
      wait_for_mma<kGivesScoreSide>(gradients.values);
      streamed_vdo_.release();
    }
    // Only now, so that the share can have the registers that the weights had.
    if constexpr (kAccumulatesDq) {
      dq_accum.start(share, kCentersTile ? centered_keys_.wait(stationary_qk_.lap() ^ last) : stationary_qk);
      ping_pong.pass();
    }
    if constexpr (kGivesScoreSide) {
      wait_for_mma<kAccumulatesDq>(gradients.score_side);
      streamed_qk_.release();
    }
    if constexpr (kAccumulatesDq) {
      wait_for_mma<0>(share);
      if (last) kCentersTile ? centered_keys_.release() : stationary_qk_.release();
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  bool large_scores_;
  Storage& shared_;
  TileScheduler queue_;
  Pipeline<StationaryQkTile, kConfig.stationary_qk_stages> stationary_qk_;
  Pipeline<StationaryVdoTile, 1> stationary_vdo_;
  Pipeline<StreamedQkTile, kConfig.kStreamedQkStages> streamed_qk_;
  Pipeline<StreamedVdoTile, kConfig.streamed_vdo_stages> streamed_vdo_;
  Biases biases_;
  Centered centered_keys_;
};

}  // namespace fmha
