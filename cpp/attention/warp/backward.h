// The backward kernel for any GPU and any head dim; docs/internals/warp-kernels.md explains it.
#pragma once

#include "attention/softmax/row_sums.h"
#include "attention/softmax/statistics.h"
#include "attention/warp/config.h"
#include "attention/warp/dq_accumulator.h"
#include "tile/dot_products.h"

namespace fmha {

// A block takes one tile of held rows and one slice of their gradients' columns. Scores have the held side as
// their rows, so the weights and the score gradients are left operands straight from registers.
template <WarpBackwardConfig kConfig>
class BackwardWarp {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kThreads = kTiling.threads(), kTiles = kTiling.row_tiles, kSlices = kConfig.slices();
  static constexpr int kStationaryRows = kTiling.stationary_rows(), kWarpRows = kTiling.warp_rows(),
                       kBlockRows = kTiling.block_rows;
  static constexpr int kScoreColumns = kConfig.score_columns(), kValueColumns = kConfig.value_columns();
  static constexpr int kValuesOffset = kConfig.streamed_vdo_offset(),
                       kStatisticsOffset = kConfig.statistics_offset();
  static constexpr bool kWhole = kConfig.whole(), kKvStationary = kPass.kv_stationary();
  static constexpr bool kNeedsScoreGradient = kPass.needs_score_gradient(),
                        kAccumulatesDq = kPass.accumulates_dq();
  static constexpr bool kGivesScoreSide = kPass.gives_qk_gradient(), kGivesValues = kPass.value_gradient,
                        kGivesShift = kPass.gives_shift_gradient();
  static constexpr bool kCentersRows = kFeatures.centers_keys && !kKvStationary;

  using Scores = DotProducts<kTiling, kConfig.scores>;
  using WeightGradients = DotProducts<kTiling, kConfig.values>;
  using StreamedTile = StagedTile<kType, kBlockRows>;
  using Statistics = ColumnStatistics<kBlockRows>;
  using WarpScores = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;

 public:
  using Params = WarpBackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    BackwardWarp(params, params.job.schedule.at(floor_div(ptx::block_index(), kSlices))).walk();
  }

 private:
  template <int kOffset>
  static FMHA_DEVICE char* shared() {
    return ptx::dynamic_shared() + kOffset;
  }

  FMHA_DEVICE BackwardWarp(const Params& params, WorkTile work)
      : params_(params),
        job_(params.job),
        large_scores_(has_large_scores(job_)),
        scale_(job_.extras.scale_of<kFeatures>(work.batch, job_.scale)),
        work_(work),
        band_(job_.band_of<kFeatures, kPass>(work)),
        blocks_(job_.blocks_of<kFeatures, kPass>(work, kStationaryRows, kBlockRows)),
        warp_(ptx::warp_index()),
        first_column_(u32(ptx::block_index()) % kSlices * kConfig.slice),
        first_head_(job_.first_streamed_head(kPass, work)),
        scores_(shared<0>(), stationary<Scores>(params.stationary_qk, job_.stationary_batches.score)),
        weight_gradients_(shared<kConfig.resident_values_offset()>(),
                          stationary<WeightGradients>(params.stationary_vdo, job_.stationary_batches.value)),
        stages_(shared<kConfig.stages_offset()>()) {}

  template <class Products>
  FMHA_DEVICE typename Products::Rows stationary(const void* array, const BatchMap& batches) const {
    return typename Products::Rows(array, params_.stationary_extents,
                                   batches.of_operand<kFeatures.sharing>(work_.batch),
                                   work_.tile * kStationaryRows, job_.stationary_head(kPass, work_))
        .shortened(job_.band.rows - band_.rows);
  }
  template <class Products>
  FMHA_DEVICE typename Products::Rows streamed(const void* array, const BatchMap& batches, Walk at) const {
    return typename Products::Rows(array, params_.streamed_extents,
                                   batches.of_operand<kFeatures.sharing>(work_.batch), first_streamed_row(at),
                                   first_head_ + at.member)
        .shortened(job_.band.columns - band_.columns);
  }
  FMHA_DEVICE auto streamed_qk(Walk at) const {
    return streamed<Scores>(params_.streamed_qk, job_.streamed_batches.score, at);
  }
  FMHA_DEVICE auto streamed_vdo(Walk at) const {
    return streamed<WeightGradients>(params_.streamed_vdo, job_.streamed_batches.value, at);
  }
  FMHA_DEVICE KeyCenter<kType, kConfig.scores.dim> key_center() const {
    return {job_, work_.batch, kKvStationary ? job_.stationary_head(kPass, work_) : first_head_};
  }
  FMHA_DEVICE int first_streamed_row(Walk at) const { return blocks_.at(at.position).index * kBlockRows; }
  FMHA_DEVICE int first_row(int tile) const {
    return work_.tile * kStationaryRows + warp_ * kWarpRows + tile * fragment::kWarpRows;
  }

  FMHA_DEVICE void load_first_stage(char* stage, Walk at) const {
    if constexpr (kWhole) {
      load_last_stage(stage, at);
    } else {
      scores_.load(stage, streamed_qk(at));
    }
  }

  FMHA_DEVICE void load_last_stage(char* stage, Walk at) const {
    if constexpr (kScoreColumns > 0) {
      StreamedTile{stage}.template load<kThreads, kScoreColumns>(streamed_qk(at), first_column_);
    }
    if constexpr (kValueColumns > 0) {
      StreamedTile{stage + kValuesOffset}.template load<kThreads, kValueColumns>(streamed_vdo(at),
                                                                                 first_column_);
    }
    if constexpr (kKvStationary) {
      const float* source = Statistics::source(
          job_.scratch.statistics_of(work_.batch, first_head_ + at.member), first_streamed_row(at));
      // A float each, so that whole warps take part or not.
#pragma unroll
      for (int first = 0; first < kBlockRows * statistics::kPerQuery; first += kThreads) {
        const int own = first + ptx::thread_index();
        if (first + warp_ * kWarpSize < kBlockRows * statistics::kPerQuery) {
          copy_async<sizeof(float)>(stage + kStatisticsOffset + own * sizeof(float), source + own, true);
        }
      }
    }
  }

  FMHA_DEVICE void walk() {
    Walk at = job_.walk_of(kPass, work_, blocks_.positions);
    if (at.steps_left > 0) {
      scores_.load_resident();
      if constexpr (kNeedsScoreGradient) weight_gradients_.load_resident();
      load_first_stage(stages_.filling(), at);
    }
    if constexpr (!kKvStationary) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        row_statistics_[tile].load(job_.scratch.statistics_of(work_.batch, work_.head), first_row(tile));
      }
    }
    const auto masks = per_tile<kTiles>([&](int tile) {
      return WarpMask<WarpScores>(band_, {first_row(tile), first_row(tile) + fragment::kWarpRows});
    });

#pragma unroll 1
    while (at.steps_left > 0) {
      Walk next = at;
      job_.route_of(kPass, blocks_.positions).advance(next);
      step(at, next, masks.of);
      at = next;
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if constexpr (kGivesValues) {
        store_gradient<kType, kPass, kConfig.values.dim>(job_.value_gradient, job_, work_, first_row(tile),
                                                         first_column_, value_gradient_[tile],
                                                         value_gradient_scale<kFeatures>(job_));
      }
      if constexpr (kCentersRows)
        row_sums_[tile].remove_center(key_center(), score_side_gradient_[tile], first_column_);
      if constexpr (kGivesScoreSide) {
        store_gradient<kType, kPass, kConfig.scores.dim>(job_.qk_gradient, job_, work_, first_row(tile),
                                                         first_column_, score_side_gradient_[tile], scale_);
      }
      if constexpr (kGivesShift) row_sums_[tile].store(job_, work_, first_row(tile));
    }
  }

  FMHA_DEVICE void step(Walk at, Walk next, const WarpMask<WarpScores> (&masks)[kTiles]) {
    const Block block = blocks_.at(at.position);
    const int head = job_.query_head(kPass, work_, at.member);
    typename Scores::Result weights = {}, gradients = {};
    if constexpr (!kWhole) add_chunked_products(weights, gradients, at);
    char* stage = stages_.advance([&](char* free) {
      if (next.steps_left > 0) load_first_stage(free, next);
    });
    const auto statistic = [&](int tile, statistics::Kind kind) {
      if constexpr (kKvStationary) {
        return reinterpret_cast<const Statistics*>(stage + kStatisticsOffset)->read(kind);
      } else {
        return row_statistics_[tile].read(kind);
      }
    };

    if constexpr (kWhole) scores_.add(weights, warp_, stage);
    if constexpr (kWhole && kNeedsScoreGradient)
      weight_gradients_.add(gradients, warp_, stage + kValuesOffset);
    FragmentA<kType, kBlockRows> packed_weights[kTiles], score_gradients[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      BlockGradient<kType, WarpScores> chain(job_, {job_.extras, work_.batch, head, first_row(tile)}, block,
                                             scale_);
      auto products = weights[tile];
      chain.recover_weights(weights[tile], statistic(tile, statistics::kLse), masks[tile], large_scores_);
      const auto delta = statistic(tile, statistics::kDelta);
      if constexpr (kGivesShift) {
        row_sums_[tile].add(chain, gradients[tile], weights[tile], products, delta);
      } else if constexpr (kNeedsScoreGradient) {
        chain.pull_back(gradients[tile], weights[tile], delta, first_column_ == 0);
        score_gradients[tile].assign(gradients[tile]);
        if constexpr (kCentersRows) row_sums_[tile].add_rounded(score_gradients[tile]);
      } else {
        chain.drop(weights[tile]);
      }
      if constexpr (kGivesValues) packed_weights[tile].assign(weights[tile]);
    }

    const WarpDqAccumulator<kConfig> dq_accum(shared<kConfig.score_gradients_offset()>(), warp_);
    if constexpr (kAccumulatesDq) dq_accum.write(score_gradients);
    if constexpr (kGivesValues)
      warp_mma<kTiling.atom>(value_gradient_, packed_weights, StreamedTile{stage + kValuesOffset});
    if constexpr (kGivesScoreSide)
      warp_mma<kTiling.atom>(score_side_gradient_, score_gradients, StreamedTile{stage});
    if constexpr (kAccumulatesDq) {
      dq_accum.add_to(job_.scratch, work_.batch, head, block.index, scores_.resident(), key_center());
    }
  }

  FMHA_DEVICE void add_chunked_products(typename Scores::Result& scores,
                                        typename Scores::Result& weight_gradients, Walk at) {
    const auto load_last = [&](char* stage) { load_last_stage(stage, at); };
    if constexpr (kNeedsScoreGradient) {
      scores_.add_all(scores, warp_, stages_, streamed_qk(at),
                      [&](char* stage) { weight_gradients_.load(stage, streamed_vdo(at)); });
      weight_gradients_.add_all(weight_gradients, warp_, stages_, streamed_vdo(at), load_last);
    } else {
      scores_.add_all(scores, warp_, stages_, streamed_qk(at), load_last);
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  bool large_scores_;
  float scale_;
  WorkTile work_;
  Band band_;
  TileBlocks<kFeatures.has_block_mask()> blocks_;
  int warp_, first_column_, first_head_;
  Scores scores_;
  WeightGradients weight_gradients_;
  CpAsyncPipeline<kConfig.stage_bytes()> stages_;
  RowStatistics row_statistics_[kTiles];
  // An accumulator cannot be empty; one that the pass does not give is never touched, and costs nothing.
  Accumulator<greatest(kScoreColumns, 16)> score_side_gradient_[kTiles] = {};
  Accumulator<greatest(kValueColumns, 16)> value_gradient_[kTiles] = {};
  RowSums<kType, WarpScores> row_sums_[kTiles];
};

}  // namespace fmha
