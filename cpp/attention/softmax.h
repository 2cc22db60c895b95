// Softmax over a row's blocks, one block at a time.
#pragma once

#include "attention/mask.h"
#include "tile/registers.h"

namespace fmha {

// Weights are 2^(score - base), with scores in base 2. Any base gives the same softmax as long as nothing
// overflows, so a row's base is its maximum as of some earlier block, and most blocks look for no maximum.
template <DType kType, int kColumns>
class OnlineSoftmax {
 public:
  using Products = Accumulator<kColumns>;
  using Weights = Packed<kType, kColumns>;

  FMHA_DEVICE OnlineSoftmax(float scale, const WarpMask<kColumns>& mask)
      : scale_(scale * kLog2E), mask_(mask) {}

  FMHA_DEVICE void add_first(Products& products, int block, Weights& weights) {
    float shrink[2];
    add_at_new_base(products, block, weights, shrink);
  }

  // `output` is the weighted sum of the earlier blocks' values, which must follow when the base moves.
  template <class Output>
  FMHA_DEVICE void add(Products& products, int block, Weights& weights, Output& output) {
    if (!mask_.hides_some_of(block) && try_old_base(products, weights)) return;
    float shrink[2];
    add_at_new_base(products, block, weights, shrink);
    output.scale_rows(shrink);
  }

  struct Row {
    float normaliser, log_sum_exp;
  };

  // A row that saw no key gets 0 and -inf.
  FMHA_DEVICE Row finish(int half) const {
    const float total = row_sum(sum_[half]);
    return {total == 0 ? 0 : ptx::reciprocal(total), (base_[half] + ptx::log2(total)) * kLn2};
  }

 private:
  // Weights are positive, so a lane's sum bounds each of them; this keeps them inside float16's range.
  static constexpr float kLargestSum = 32768;
  // Finite, so that a row with nothing visible yet computes no inf - inf.
  static constexpr float kLowestBase = -3.402823466e38f;

  FMHA_DEVICE bool try_old_base(const Products& products, Weights& weights) {
    float sum[2] = {-0.f, -0.f};  // Adding to -0 is free: the compiler drops it.
    weights.assign(products, [&](float product, int half) {
      const float weight = ptx::exp2(fmaf(product, scale_, -base_[half]));
      sum[half] += weight;
      return weight;
    });
    if (ptx::any_lane(fmaxf(sum[0], sum[1]) > kLargestSum)) return false;
    sum_[0] += sum[0], sum_[1] += sum[1];
    return true;
  }

  FMHA_DEVICE void add_at_new_base(Products& scores, int block, Weights& weights, float (&shrink)[2]) {
    // The scale goes before the mask and the maximum because it may be zero or negative.
    scores.for_each([&](float& score, int, int) { score = ptx::rounded_product(score, scale_); });
    if (mask_.hides_some_of(block)) mask_.fill_hidden(scores, block, -ptx::infinity());
    float top[2][2] = {{base_[0], base_[0]}, {base_[1], base_[1]}};  // Two chains a row hide the latency.
    scores.for_each(
        [&](float score, int half, int slot) { top[half][slot % 2] = fmaxf(top[half][slot % 2], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = row_max(fmaxf(top[half][0], top[half][1]));
      shrink[half] = ptx::exp2(base_[half] - base);
      sum_[half] *= shrink[half];
      base_[half] = base;
    }
    weights.assign(scores, [&](float score, int half) {
      const float weight = ptx::exp2(score - base_[half]);
      sum_[half] += weight;
      return weight;
    });
  }

  float scale_;
  const WarpMask<kColumns>& mask_;
  float base_[2] = {kLowestBase, kLowestBase};
  float sum_[2] = {};  // Over this lane's columns only.
};

}  // namespace fmha
