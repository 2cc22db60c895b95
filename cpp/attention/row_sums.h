// Sums over each of 16 queries' score gradients, in a pass that holds queries. The plain sum would be zero
// but for rounding, a sink or the residual's cotangent.
#pragma once

#include "attention/key_center.h"
#include "attention/softmax_gradient.h"

namespace fmha {

template <DType kType, class Strip>
class RowSums {
  static constexpr Features kFeatures = Strip::kFeatures;
  using Scores = typename Strip::Scores;
  using Chain = BlockGradient<kType, Strip>;

 public:
  // The shift pass's whole work on a block. `products` is needed only for the scale's gradient.
  template <class Delta>
  FMHA_DEVICE void add(const Chain& chain, Scores& gradients, Scores& weights, Scores& products,
                       const Delta& delta) {
    if constexpr (kFeatures.scale_gradient) {
      // Each becomes its score's derivative by the scale. A hidden cell's may be anything.
      products.for_each([&](float& x, int half, int slot) { x = weights.at(half, slot) == 0 ? 0 : x; });
      chain.pull_back_scores(products, false);
      weights.for_each([&](float x, int half, int slot) { means_[half] += x * products.at(half, slot); });
    }
    chain.pull_back_softmax(gradients, weights, delta);
    gradients.for_each([&](float x, int half, int slot) {
      sums_[half] += x;
      if constexpr (kFeatures.scale_gradient) scale_gradients_[half] += x * products.at(half, slot);
    });
  }

  FMHA_DEVICE void store(const BackwardJob& job, Work work, int first_row) const {
    const GlobalRows<float, kFeatures.scale_gradient ? 3 : 1> rows(
        job.held_score_gradient, job.gradient_extents(), work.batch, first_row, work.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment::row(ptx::lane(), half);
      const float found[] = {sums_[half], scale_gradients_[half], means_[half]};
#pragma unroll
      for (int i = 0; i < rows.kDim; ++i) {
        const float sum = row_sum(found[i]);
        if (rows.has(row) && ptx::lane() % 4 == 0) rows.at(row)[i] = sum;
      }
    }
  }

  // `BlockGradient::pull_back` and the rounding after it, for a pass that gives the queries' gradient and
  // centers the keys.
  template <class Delta>
  FMHA_DEVICE void pull_back(const Chain& chain, Packed<kType, Strip::kColumns>& rounded, Scores& gradients,
                             Scores& weights, const Delta& delta, bool adds_to_options = true) {
    if constexpr (kFeatures.softcap) {
      weights.for_each([&](float x, int half, int slot) { means_[half] += x * chain.cap_slope(half, slot); });
    }
    chain.pull_back_softmax(gradients, weights, delta);
    if constexpr (kFeatures.softcap) gradients.for_each([&](float x, int half, int) { sums_[half] += x; });
    chain.pull_back_scores(gradients, adds_to_options);
    rounded.assign(gradients);
    gradients.for_each([&](float x, int half, int slot) {
      const float used = rounded.get(fragment::element(half, slot));
      excess_[half] += kFeatures.softcap ? used - x : used;
    });
  }

  // Under a softcap the gradients have a true sum, so only their errors are taken out: their rounding, and
  // that of delta, which is spread as the weights are and so meets the mean slope.
  template <int kDim, int kColumns>
  FMHA_DEVICE void remove_center(KeyCenter<kType, kDim> center, Accumulator<kColumns>& gradient,
                                 int first_column) const {
    const auto factor = [&](int half) {
      return row_sum(kFeatures.softcap ? fmaf(sums_[half], row_sum(means_[half]), excess_[half])
                                       : excess_[half]);
    };
    center.subtract_from(gradient, first_column, {factor(0), factor(1)});
  }

 private:
  float sums_[2] = {}, scale_gradients_[2] = {}, excess_[2] = {};
  float means_[2] = {};  // By the weights: of the derivative by the scale, or of the softcap's slope.
};

}  // namespace fmha
