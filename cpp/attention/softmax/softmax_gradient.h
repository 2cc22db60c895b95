// The backward passes' work on a block of scores. The statistics are functions of an element's half and slot.
#pragma once

#include "attention/params/backward.h"
#include "attention/softmax/dropout.h"
#include "attention/softmax/mask.h"
#include "attention/softmax/score.h"
#include "tile/store.h"

namespace fmha {

// Whether some residual is too large for the quick way to recover weights.
FMHA_DEVICE bool has_large_scores(const BackwardJob& job) {
  return ptx::uniform(job.scratch.header->has_large_scores);
}

// The chain from products to weights, and back, for one block.
template <DType kType, class ScoreFragment>
class BlockGradient {
  static constexpr Features kFeatures = ScoreFragment::kFeatures;
  static constexpr bool kNatural = kFeatures.alters_scores();
  using Scores = typename ScoreFragment::Scores;

 public:
  FMHA_DEVICE BlockGradient(const BackwardJob& job, const ScoreFragment& frag, Block block, float scale)
      : job_(job), frag_(frag), block_(block), scale_(scale) {}

  // Turns dot products into the weights that the forward pass gave them before dropout.
  template <class LogSumExp>
  FMHA_DEVICE void recover_weights(Scores& products, const LogSumExp& log_sum_exp,
                                   const WarpMask<ScoreFragment>& mask, bool large_scores,
                                   const typename ScoreFragment::StagedBias& bias = {}) {
    if constexpr (kNatural) alter_scores<kType>(products, frag_, block_, scale_, bias, slopes_);
    const float scale = kNatural ? kLog2E : scale_ * kLog2E;
    if (large_scores) {
      recover_large_weights(products, scale);
    } else {
      products.for_each([&](float& x, int half, int slot) {
        x = ptx::exp2(score_above<kType>(log_sum_exp(half, slot), x, scale));
      });
    }
    if (mask.hides_some_of(block_)) mask.fill_hidden(products, frag_, block_, 0);
  }

  // For a pass that gives only the values' gradient.
  FMHA_DEVICE void drop(Scores& weights) const {
    if constexpr (kFeatures.dropout)
      draw_dropout(frag_, block_, [&](int i, bool kept) { weights.x[i] = kept ? weights.x[i] : 0; });
  }

  // Turns the gradients of the weights into those of the scaled products, and drops weights.
  template <class Delta>
  FMHA_DEVICE void pull_back(Scores& gradients, Scores& weights, const Delta& delta,
                             bool adds_to_options = true) const {
    pull_back_softmax(gradients, weights, delta);
    pull_back_scores(gradients, adds_to_options);
  }

  // Its first half, as far as the final scores.
  template <class Delta>
  FMHA_DEVICE void pull_back_softmax(Scores& gradients, Scores& weights, const Delta& delta) const {
    const auto through_softmax = [&](int i, float gradient) {
      gradients.x[i] = weights.x[i] * (gradient - delta(fragment::half_of(i), fragment::slot_of(i)));
    };
    if constexpr (kFeatures.dropout) {
      draw_dropout(frag_, block_, [&](int i, bool kept) {
        through_softmax(i, (kept ? gradients.x[i] : 0) * frag_.extras.kept_scale);
        weights.x[i] = kept ? weights.x[i] : 0;
      });
    } else {
      gradients.for_each(
          [&](float x, int half, int slot) { through_softmax(fragment::element(half, slot), x); });
    }
  }

  // Its second half.
  FMHA_DEVICE void pull_back_scores(Scores& gradients, bool adds_to_options) const {
    fmha::pull_back_scores<kType>(gradients, frag_, block_, slopes_, adds_to_options);
  }

 private:
  // Huge scores tie, and their residual then has no digits left for the number of them: the remainder has.
  FMHA_DEVICE void recover_large_weights(Scores& scores, float scale) const {
    const Extras& extras = frag_.extras;
    float lse, lse_lo;
    const auto load = [&](int query, int head) {
      const i64 index = extras.query_index(frag_.batch, least(query, extras.queries - 1), head);
      lse = load_operand(job_.lse + index);
      if (lse == -ptx::infinity()) lse = ptx::infinity();
      lse_lo = extras.lse_lo ? load_operand(extras.lse_lo + index) : 0;
    };
    const auto recover = [&](int half, int slot, float lse, float lse_lo) {
      float& x = scores.x[fragment::element(half, slot)];
      // Rounded just as the forward pass rounded it, a row's top score cancels exactly.
      const float score = kNatural ? x : ptx::rounded_product(ptx::rounded_product(x, scale), kLn2);
      const float exponent = score - lse - lse_lo;
      x = ptx::exp2(exponent > 0 ? 0 : exponent * kLog2E);
    };
    if constexpr (ScoreFragment::kTransposed) {
      // Each lane loads for one query. With loads for all its columns in flight, registers would spill.
#pragma unroll
      for (int slot = 0; slot < ScoreFragment::kColumns / 4; ++slot) {
        if (slot % 8 == 0)
          load(block_.index * ScoreFragment::kColumns + slot * 4 + ptx::lane(), frag_.head(0));
        const int lane = fragment::column(ptx::lane(), slot % 8);
        const float own = ptx::shuffle(lse, lane), lost = ptx::shuffle(lse_lo, lane);
        recover(0, slot, own, lost), recover(1, slot, own, lost);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load(frag_.row(half), frag_.head(half));
#pragma unroll
        for (int slot = 0; slot < ScoreFragment::kColumns / 4; ++slot) recover(half, slot, lse, lse_lo);
      }
    }
  }

  const BackwardJob& job_;
  ScoreFragment frag_;
  Block block_;
  float scale_;
  ScoreSlopes<kType, ScoreFragment> slopes_;
};

// What the values' gradient is multiplied by in the end.
template <Features kFeatures>
FMHA_DEVICE float value_gradient_scale(const BackwardJob& job) {
  return kFeatures.dropout ? job.extras.kept_scale : 1;
}

// Stores 16 rows of one of the held side's gradients, times `scale`.
template <DType kType, Pass kPass, int kDim, int kColumns>
FMHA_DEVICE void store_gradient(void* array, const BackwardJob& job, WorkTile work, int first_row,
                                int first_column, const Accumulator<kColumns>& gradient, float scale) {
  constexpr DType kStored = kPass.in_splits ? DType::kFloat32 : kType;
  const GlobalRows<Element<kStored>, kDim> rows(array, job.gradient_extents(), work.batch, first_row,
                                                work.head);
  store<kStored>(rows, first_column, gradient, {scale, scale});
}

}  // namespace fmha
