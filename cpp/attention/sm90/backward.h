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
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers, kHeldRows = Sm90BackwardConfig::kHeldRows;
  static constexpr int kBlockRows = kConfig.block_rows;
  static constexpr bool kHoldsKeys = kPass.holds_keys(), kSumsQueries = kPass.sums_queries();
  static constexpr bool kNeedsScoreGradient = kPass.needs_score_gradient();
  static constexpr bool kGivesScoreSide = kPass.gives_held_score_gradient(),
                        kGivesValues = kPass.value_gradient, kGivesShift = kPass.gives_shift_gradient();
  static constexpr bool kCentersTile = kConfig.centers_tile(),
                        kCentersRows = kFeatures.centers_keys && !kHoldsKeys;
  // Each consumer's sums in order take an assistant. The others center the keys.
  static constexpr int kAdders = kPass.in_order * kConsumers,
                       kCenterers = kCentersTile * (kAssistants - kAdders);

  using HeldScoreTile = SharedTile<kType, kHeldRows, kConfig.head_dim>;
  using HeldValueTile = SharedTile<kType, kHeldRows, kConfig.value_dim>;
  using WalkedScoreTile = SharedTile<kType, kBlockRows, kConfig.head_dim>;
  using WalkedValueTile = SharedTile<kType, kBlockRows, kConfig.value_dim>;
  using WarpStrip = Strip<kFeatures, kBlockRows, kHoldsKeys>;
  using Biases = BiasRing<WarpStrip, kHeldRows>;
  using Centered = CenteredKeys<HeldScoreTile, kType, kHeldRows, kConfig.head_dim, kCenterers>;
  using Center = KeyCenter<kType, kConfig.head_dim>;

  struct Storage {
    HeldScoreTile held_scores[kConfig.held_score_stages];
    WalkedScoreTile walked_scores[kConfig.kWalkedScoreStages];
    WalkedValueTile walked_values[kConfig.walked_value_stages];
    // The bias, the held values, the centered keys and the query sums, in the kernels that have them. As
    // members they would take a swizzle period each even when absent. The 16 bytes more are because an array
    // cannot be empty.
    static constexpr int kCenteredAt = Biases::kBytes + kNeedsScoreGradient * sizeof(HeldValueTile),
                         kQuerySumsAt = kCenteredAt + kCentersTile * sizeof(HeldScoreTile);
    char optional[kQuerySumsAt + kSumsQueries * sizeof(typename QuerySums<kConfig>::Storage) + 16];
    ColumnStatistics<kBlockRows> statistics[kConfig.kWalkedScoreStages];
    RingBarriers<kConfig.held_score_stages> held_score_barriers;
    RingBarriers<1> held_value_barriers;
    RingBarriers<kConfig.kWalkedScoreStages> walked_score_barriers;
    RingBarriers<kConfig.walked_value_stages> walked_value_barriers;
    typename QuerySums<kConfig>::Barriers query_sum_barriers;
    typename Biases::Barriers bias_barriers;
    typename Centered::Barriers centered_barriers;
    WorkQueue::Storage queue;

    FMHA_DEVICE auto& held_values() {
      return reinterpret_cast<HeldValueTile(&)[1]>(optional[Biases::kBytes]);
    }
    FMHA_DEVICE auto& centered_keys() { return reinterpret_cast<HeldScoreTile&>(optional[kCenteredAt]); }
    FMHA_DEVICE auto& query_sums() {
      return reinterpret_cast<typename QuerySums<kConfig>::Storage&>(optional[kQuerySumsAt]);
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
    Accumulator<HeldScoreTile::kColumns> score_side;
    Accumulator<HeldValueTile::kColumns> values;
    RowSums<kType, WarpStrip> rows;
  };

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    BackwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    run_roles<kConsumers>([&] { self.init(); }, [&] { self.produce(); },
                          [&](int warp) { self.consume(warp); },
                          [&](int assistant) { self.assist(assistant); });
  }

 private:
  FMHA_DEVICE BackwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        queue_(shared.queue),
        held_scores_(shared.held_scores, shared.held_score_barriers),
        held_values_(shared.held_values(), shared.held_value_barriers),
        walked_scores_(shared.walked_scores, shared.walked_score_barriers),
        walked_values_(shared.walked_values, shared.walked_value_barriers),
        biases_(shared.optional, shared.bias_barriers),
        centered_keys_(shared.centered_keys(), shared.centered_barriers) {}

  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    shared_.held_score_barriers.init(kWarps + kCenterers);
    shared_.held_value_barriers.init(kWarps);
    shared_.walked_score_barriers.init(kWarps);
    shared_.walked_value_barriers.init(kWarps);
    shared_.query_sum_barriers.init();
    shared_.bias_barriers.init(kWarps);
    if constexpr (kCentersTile) shared_.centered_barriers.init(kWarps);
    shared_.queue.barriers.init(kWarps + kCenterers);
  }

  FMHA_DEVICE auto blocks_of(Work work) const {
    return job_.blocks_of<kFeatures, kPass>(work, kHeldRows, kBlockRows);
  }

  FMHA_DEVICE void produce() {
    queue_.produce<kPass.in_order>(job_.schedule, params_.tickets, [&](Work work, auto draw_next) {
      const auto blocks = blocks_of(work);
      const Route route = job_.route_of(kPass, blocks.positions);
      Walk walk = job_.walk_of(kPass, work, blocks.positions);
      if (walk.steps_left <= 1) draw_next();
      if (walk.steps_left == 0) return;
      const Band band = job_.band_of<kFeatures, kPass>(work);
      const SideRows held(job_.held_batches, work.batch, job_.band.rows, params_.held_heads, band.rows);
      const SideRows walked(job_.walked_batches, work.batch, job_.band.columns, params_.walked_heads,
                            band.columns);
      const int held_row = work.tile * kHeldRows + held.score.shift, held_head = job_.held_head(kPass, work);
      const int first_head = job_.first_walked_head(kPass, work);
      const auto load_step = [&] {
        const int block = blocks.at(walk.position).index;
        load_walked(work.batch, walked, block * kBlockRows, first_head + walk.member);
        const int matrix =
            job_.extras.bias_layout.matrix<kFeatures>(work.batch, job_.query_head(kPass, work, walk.member));
        biases_.load(params_.bias, matrix, work.tile, block);
      };
      // The held tiles' slots come free late, so the first step's tiles go before them.
      HeldScoreTile::prefetch(params_.held_score, held.score.batch, held_row,
                              held_head + held.score.head_shift);
      if constexpr (kNeedsScoreGradient)
        HeldValueTile::prefetch(params_.held_value, held.value.batch, held_row,
                                held_head + held.value.head_shift);
      load_step();
      if constexpr (kNeedsScoreGradient)
        held_values_.load(params_.held_value, held.value.batch, held_row, held_head + held.value.head_shift);
      held_scores_.load(params_.held_score, held.score.batch, held_row, held_head + held.score.head_shift);
#pragma unroll 1
      for (route.advance(walk); walk.steps_left > 0; route.advance(walk)) {
        if (walk.steps_left == 1) draw_next();
        load_step();
      }
    });
  }

  FMHA_DEVICE void load_walked(int batch, SideRows rows, int row, int head) {
    auto& statistics = shared_.statistics[walked_scores_.stage()];
    walked_scores_.fill([&](WalkedScoreTile& tile, ptx::Barrier& full) {
      full.arrive_expecting(sizeof(tile) + kHoldsKeys * sizeof(statistics));
      tile.load(params_.walked_score, rows.score.batch, row + rows.score.shift, head + rows.score.head_shift,
                full);
      if constexpr (kHoldsKeys) {
        ptx::load_bytes(&statistics, statistics.source(job_.scratch.statistics_of(batch, head), row),
                        sizeof(statistics), full);
      }
    });
    walked_values_.load(params_.walked_value, rows.value.batch, row + rows.value.shift,
                        head + rows.value.head_shift);
  }

  FMHA_DEVICE void assist(int assistant) {
    assistant < kAdders ? add_in_order(assistant) : center_keys(assistant - kAdders);
  }

  FMHA_DEVICE void center_keys(int writer) {
    if constexpr (kCentersTile) {
      for (Work work = queue_.receive(); work.exists(); work = queue_.receive()) {
        if (job_.walk_of(kPass, work, blocks_of(work).positions).steps_left > 0)
          centered_keys_.write(writer, held_scores_, {job_, work.batch, job_.held_head(kPass, work)});
      }
    }
  }

  FMHA_DEVICE void add_in_order(int consumer) {
    if constexpr (kPass.in_order) {
      static_assert(!kFeatures.surveyed(), "the tiles that visit a block must be consecutive");
      QuerySums<kConfig>(shared_.query_sums(), shared_.query_sum_barriers, consumer * kWarpgroupWarps)
          .add_in_order(job_.scratch, [&](auto step) {
            return --step.work.tile >= 0 && blocks_of(step.work).positions.contains(step.block);
          });
    }
  }

  FMHA_DEVICE void consume(int warp) {
    const Turns<kConsumers> turns(floor_div(warp, kWarpgroupWarps));
    large_scores_ = has_large_scores(job_);
    QuerySums<kConfig> query_sums(shared_.query_sums(), shared_.query_sum_barriers, warp);
    for (Work work = queue_.receive(); work.exists(); work = queue_.receive()) {
      const int first_row = work.tile * kHeldRows + warp * fragment::kWarpRows;
      const WarpMask<WarpStrip> mask(job_.band_of<kFeatures, kPass>(work),
                                     {first_row, first_row + fragment::kWarpRows});
      RowStatistics row_statistics;
      if constexpr (!kHoldsKeys)
        row_statistics.load(job_.scratch.statistics_of(work.batch, work.head), first_row);
      const float scale = job_.extras.scale_of<kFeatures>(work.batch, job_.scale);
      Gradients gradients{};

      const auto blocks = blocks_of(work);
      const Route route = job_.route_of(kPass, blocks.positions);
      Walk walk = job_.walk_of(kPass, work, blocks.positions);
      if (walk.steps_left > 0) {
        held_scores_.wait();
        if constexpr (kNeedsScoreGradient) held_values_.wait();
      }
#pragma unroll 1
      for (; walk.steps_left > 0; route.advance(walk)) {
        const WarpStrip strip{job_.extras, work.batch, job_.query_head(kPass, work, walk.member), first_row};
        const Block block = blocks.at(walk.position);
        const BlockGradient<kType, WarpStrip> chain(job_, strip, block, scale);
        typename QuerySums<kConfig>::Share share;
        if constexpr (kHoldsKeys) {
          step(warp, turns, walk, chain, mask, shared_.statistics[walked_scores_.stage()], gradients,
               query_sums, share);
        } else {
          step(warp, turns, walk, chain, mask, row_statistics, gradients, query_sums, share);
        }
        if constexpr (kSumsQueries)
          query_sums.add_to(job_.scratch, {{work.tile, strip.first_head, work.batch}, block.index}, share);
      }

      if constexpr (kGivesValues) {
        store_gradient<kType, kPass, kConfig.value_dim>(job_.value_gradient, job_, work, first_row, 0,
                                                        gradients.values,
                                                        value_gradient_scale<kFeatures>(job_));
      }
      if constexpr (kCentersRows) {
        gradients.rows.remove_center(Center(job_, work.batch, job_.first_walked_head(kPass, work)),
                                     gradients.score_side, 0);
      }
      if constexpr (kGivesScoreSide) {
        store_gradient<kType, kPass, kConfig.head_dim>(job_.held_score_gradient, job_, work, first_row, 0,
                                                       gradients.score_side, scale);
      }
      if constexpr (kGivesShift) gradients.rows.store(job_, work, first_row);
    }
    if constexpr (kSumsQueries) query_sums.finish();
  }

  template <class Statistics>
  FMHA_DEVICE void step(int warp, const Turns<kConsumers>& turns, Walk walk,
                        BlockGradient<kType, WarpStrip> chain, const WarpMask<WarpStrip>& mask,
                        const Statistics& statistics, Gradients& gradients, QuerySums<kConfig>& query_sums,
                        typename QuerySums<kConfig>::Share& share) {
    constexpr int kRows = fragment::kWarpgroupRows;
    const int own_row = floor_div(warp, kWarpgroupWarps) * kRows;
    const bool last = walk.steps_left == 1;
    const auto held_scores = held_scores_.current().view();
    Accumulator<kBlockRows> weights, score_gradients;
    Packed<kType, kBlockRows> packed_weights, packed_score_gradients;

    // First turn: the scores, and the gradient of the weights.
    const auto walked_scores = walked_scores_.wait().view();
    const auto walked_values = walked_values_.current().view();
    turns.take();
    start_product(weights, held_scores.template rows<kRows>(own_row), walked_scores.transposed());
    if constexpr (kNeedsScoreGradient) {
      walked_values_.wait();
      start_product(score_gradients, held_values_.current().view().template rows<kRows>(own_row),
                    walked_values.transposed());
    }
    turns.pass();

    const auto bias = biases_.take(warp);
    finish_product<kNeedsScoreGradient>(weights);
    const auto log_sum_exp = statistics.read(statistics::kLogSumExp);
    if (!kSumsQueries && last) held_scores_.release();
    Accumulator<kBlockRows> products;
    if constexpr (kFeatures.scale_gradient) products = weights;
    chain.recover_weights(weights, log_sum_exp, mask, large_scores_, bias);

    if constexpr (kNeedsScoreGradient) {
      finish_product<0>(score_gradients);
      const auto delta = statistics.read(statistics::kDelta);
      if (last) held_values_.release();
      if (kCentersTile && last) held_scores_.release();
      if constexpr (!kGivesValues) walked_values_.release();
      if constexpr (kGivesShift) {
        walked_scores_.release();
        gradients.rows.add(chain, score_gradients, weights, products, delta);
      } else {
        chain.pull_back(score_gradients, weights, delta);
        packed_score_gradients.assign(score_gradients);
        if constexpr (kCentersRows) gradients.rows.add_rounded(packed_score_gradients);
        pin(packed_score_gradients);
      }
    } else {
      ptx::fence_async_proxy_as_warp();  // For the statistics.
      walked_scores_.release();
      chain.drop(weights);
      walked_values_.wait();
    }
    if constexpr (kGivesValues) packed_weights.assign(weights), pin(packed_weights);
    if constexpr (kSumsQueries) {
      query_sums.publish(packed_score_gradients);  // Its fence also serves the statistics.
    } else if constexpr (kHoldsKeys && kGivesScoreSide) {
      ptx::fence_async_proxy_as_warp();
    }

    // Second turn: the gradients. That of the shift takes no product.
    if constexpr (!kGivesShift) turns.take();
    if constexpr (kGivesValues) start_product(gradients.values, packed_weights, walked_values, true);
    if constexpr (kGivesScoreSide)
      start_product(gradients.score_side, packed_score_gradients, walked_scores, true);
    if constexpr (!kGivesShift && !kSumsQueries) turns.pass();
    if constexpr (kGivesValues) {
      finish_product<kGivesScoreSide>(gradients.values);
      walked_values_.release();
    }
    // Only now, so that the share can have the registers that the weights had.
    if constexpr (kSumsQueries) {
      query_sums.start(share, kCentersTile ? centered_keys_.wait(held_scores_.lap() ^ last) : held_scores);
      turns.pass();
    }
    if constexpr (kGivesScoreSide) {
      finish_product<kSumsQueries>(gradients.score_side);
      walked_scores_.release();
    }
    if constexpr (kSumsQueries) {
      finish_product<0>(share);
      if (last) kCentersTile ? centered_keys_.release() : held_scores_.release();
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  bool large_scores_;
  Storage& shared_;
  WorkQueue queue_;
  Ring<HeldScoreTile, kConfig.held_score_stages> held_scores_;
  Ring<HeldValueTile, 1> held_values_;
  Ring<WalkedScoreTile, kConfig.kWalkedScoreStages> walked_scores_;
  Ring<WalkedValueTile, kConfig.walked_value_stages> walked_values_;
  Biases biases_;
  Centered centered_keys_;
};

}  // namespace fmha
