// The backward passes' work on a block of scores. The statistics are functions of an element's half and slot.
#pragma once

#include "attention/mask.h"
#include "attention/score.h"
#include "core/backward.h"
#include "tile/store.h"

namespace fmha {

// Turns dot products into the weights that the forward pass gave them.
template <DType kType>
class WeightRecovery {
 public:
  FMHA_DEVICE explicit WeightRecovery(const BackwardJob& job)
      : scale_(job.scale * kLog2E), large_scores_(ptx::uniform(job.scratch.header->has_large_scores)) {}

  template <int kColumns, class LogSumExp>
  FMHA_DEVICE void apply(Accumulator<kColumns>& products, const LogSumExp& log_sum_exp,
                         const WarpMask<kColumns>& mask, int block) const {
    if (large_scores_) {
      // Rounded just as the residual was, a row's top score cancels against it exactly.
      products.for_each([&](float& x, int half, int slot) {
        const float score = ptx::rounded_product(ptx::rounded_product(x, scale_), kLn2);
        const float exponent = score - statistics::natural_form(log_sum_exp(half, slot));
        x = ptx::exp2(exponent > 0 ? 0 : exponent * kLog2E);
      });
    } else {
      products.for_each([&](float& x, int half, int slot) {
        x = ptx::exp2(score_above<kType>(log_sum_exp(half, slot), x, scale_));
      });
    }
    if (mask.hides_some_of(block)) mask.fill_hidden(products, block, 0);
  }

 private:
  float scale_;
  bool large_scores_;
};

// Turns the gradients of the weights into those of the scores.
template <int kColumns, class Delta>
FMHA_DEVICE void pull_back_softmax(Accumulator<kColumns>& gradients, const Accumulator<kColumns>& weights,
                                   const Delta& delta) {
  gradients.for_each(
      [&](float& x, int half, int slot) { x = weights.at(half, slot) * (x - delta(half, slot)); });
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
