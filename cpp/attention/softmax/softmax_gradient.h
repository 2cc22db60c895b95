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
template <DType kType, class Strip>
class BlockGradient {
  static constexpr Features kFeatures = Strip::kFeatures;
  static constexpr bool kNatural = kFeatures.alters_scores();
  using Scores = typename Strip::Scores;

 public:
  FMHA_DEVICE BlockGradient(const BackwardJob& job, const Strip& strip, Block block, float scale)
      : job_(job), strip_(strip), block_(block), scale_(scale) {}

  // Turns dot products into the weights that the forward pass gave them before dropout.
  template <class LogSumExp>
  FMHA_DEVICE void recover_weights(Scores& products, const LogSumExp& log_sum_exp,
                                   const WarpMask<Strip>& mask, bool large_scores,
                                   const typename Strip::StagedBias& bias = {}) {
    if constexpr (kNatural) alter_scores<kType>(products, strip_, block_, scale_, bias, slopes_);
    const float scale = kNatural ? kLog2E : scale_ * kLog2E;
    if (large_scores) {
      recover_large_weights(products, scale);
    } else {
      products.for_each([&](float& x, int half, int slot) {
        x = ptx::exp2(score_above<kType>(log_sum_exp(half, slot), x, scale));
      });
    }
    if (mask.hides_some_of(block_)) mask.fill_hidden(products, strip_, block_, 0);
  }

  // For a pass that gives only the values' gradient.
  FMHA_DEVICE void drop(Scores& weights) const {
    if constexpr (kFeatures.dropout)
      draw_dropout(strip_, block_, [&](int i, bool kept) { weights.x[i] = kept ? weights.x[i] : 0; });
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
      draw_dropout(strip_, block_, [&](int i, bool kept) {
        through_softmax(i, (kept ? gradients.x[i] : 0) * strip_.extras.kept_scale);
        weights.x[i] = kept ? weights.x[i] : 0;
      });
    } else {
      gradients.for_each(
          [&](float x, int half, int slot) { through_softmax(fragment::element(half, slot), x); });
    }
  }

  // Its second half.
  FMHA_DEVICE void pull_back_scores(Scores& gradients, bool adds_to_options) const {
    fmha::pull_back_scores<kType>(gradients, strip_, block_, slopes_, adds_to_options);
  }

 private:
  // Huge scores tie, and their residual then has no digits left for the number of them: the remainder has.
  FMHA_DEVICE void recover_large_weights(Scores& scores, float scale) const {
    const Extras& extras = strip_.extras;
    float residual, remainder;
    const auto load = [&](int query, int head) {
      const i64 index = extras.query_index(strip_.batch, least(query, extras.queries - 1), head);
      residual = load_operand(job_.residual + index);
      if (residual == -ptx::infinity()) residual = ptx::infinity();
      remainder = extras.remainder ? load_operand(extras.remainder + index) : 0;
    };
    const auto recover = [&](int half, int slot, float residual, float remainder) {
      float& x = scores.x[fragment::element(half, slot)];
      // Rounded just as the forward pass rounded it, a row's top score cancels exactly.
      const float score = kNatural ? x : ptx::rounded_product(ptx::rounded_product(x, scale), kLn2);
      const float exponent = score - residual - remainder;
      x = ptx::exp2(exponent > 0 ? 0 : exponent * kLog2E);
    };
    if constexpr (Strip::kTransposed) {
      // Each lane loads for one query. With loads for all its columns in flight, registers would spill.
#pragma unroll
      for (int slot = 0; slot < Strip::kColumns / 4; ++slot) {
        if (slot % 8 == 0) load(block_.index * Strip::kColumns + slot * 4 + ptx::lane(), strip_.head(0));
        const int lane = fragment::column(ptx::lane(), slot % 8);
        const float own = ptx::from_lane(residual, lane), lost = ptx::from_lane(remainder, lane);
        recover(0, slot, own, lost), recover(1, slot, own, lost);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load(strip_.row(half), strip_.head(half));
#pragma unroll
        for (int slot = 0; slot < Strip::kColumns / 4; ++slot) recover(half, slot, residual, remainder);
      }
    }
  }

  const BackwardJob& job_;
  Strip strip_;
  Block block_;
  float scale_;
  ScoreSlopes<kType, Strip> slopes_;
};

// What the values' gradient is multiplied by in the end.
template <Features kFeatures>
FMHA_DEVICE float value_gradient_scale(const BackwardJob& job) {
  return kFeatures.dropout ? job.extras.kept_scale : 1;
}

// Stores 16 rows of one of the held side's gradients, times `scale`.
template <DType kType, Pass kPass, int kDim, int kColumns>
FMHA_DEVICE void store_gradient(void* array, const BackwardJob& job, Work work, int first_row,
                                int first_column, const Accumulator<kColumns>& gradient, float scale) {
  constexpr DType kStored = kPass.in_parts ? DType::kFloat32 : kType;
  const GlobalRows<Element<kStored>, kDim> rows(array, job.gradient_extents(), work.batch, first_row,
                                                work.head);
  store<kStored>(rows, first_column, gradient, {scale, scale});
}

}  // namespace fmha
