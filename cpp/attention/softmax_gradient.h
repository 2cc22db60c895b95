// The backward passes' work on a block of scores. The statistics are functions of an element's half and slot.
#pragma once

#include "attention/dropout.h"
#include "attention/mask.h"
#include "attention/score.h"
#include "core/backward.h"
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
  FMHA_DEVICE BlockGradient(const BackwardJob& job, const Strip& strip, Block block)
      : job_(job), strip_(strip), block_(block) {}

  // Turns dot products into the weights that the forward pass gave them before dropout.
  template <class LogSumExp>
  FMHA_DEVICE void recover_weights(Scores& products, const LogSumExp& log_sum_exp,
                                   const WarpMask<Strip>& mask, bool large_scores,
                                   const typename Strip::StagedBias& bias = {}) {
    if constexpr (kNatural) alter_scores<kType>(products, strip_, block_, job_.scale, bias, slopes_);
    const float scale = kNatural ? kLog2E : job_.scale * kLog2E;
    if (large_scores) {
      // Rounded just as the residual was, a row's top score cancels against it exactly.
      products.for_each([&](float& x, int half, int slot) {
        const float score = kNatural ? x : ptx::rounded_product(ptx::rounded_product(x, scale), kLn2);
        const float exponent = kFeatures.may_be_huge()
                                   ? above_whole_residual(score, half, slot)
                                   : score - statistics::natural_form(log_sum_exp(half, slot));
        x = ptx::exp2(exponent > 0 ? 0 : exponent * kLog2E);
      });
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
    pull_back_scores<kType>(gradients, strip_, block_, slopes_, adds_to_options);
  }

  // The same, but only as far as the final scores.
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

 private:
  // Huge scores tie, and their residual then has no digits left for the number of them.
  FMHA_DEVICE float above_whole_residual(float score, int half, int slot) const {
    const i64 index =
        strip_.extras.query_index(strip_.batch, strip_.query(block_, half, slot), strip_.head(half));
    const float residual = load_operand(job_.residual + index);
    return score - (residual == -ptx::infinity() ? ptx::infinity() : residual) -
           load_operand(strip_.extras.remainder + index);
  }

  const BackwardJob& job_;
  Strip strip_;
  Block block_;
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

// The sums of 16 queries' score gradients, which would be zero but for rounding, a sink or the residual.
struct ShiftGradient {
  float sums[2] = {};

  template <int kColumns>
  FMHA_DEVICE void add(Accumulator<kColumns>& score_gradients) {
    score_gradients.for_each([&](float x, int half, int) { sums[half] += x; });
  }

  FMHA_DEVICE void store(const BackwardJob& job, Work work, int first_row) const {
    const GlobalRows<float, 1> rows(job.held_score_gradient, job.gradient_extents(), work.batch, first_row,
                                    work.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment::row(ptx::lane(), half);
      const float sum = row_sum(sums[half]);
      if (rows.has(row) && ptx::lane() % 4 == 0) *rows.at(row) = sum;
    }
  }
};

}  // namespace fmha
