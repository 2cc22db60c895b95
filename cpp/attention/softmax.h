// Softmax over a row's blocks, one block at a time.
#pragma once

#include "attention/mask.h"
#include "attention/score.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

// The sum of a row's weights, over one lane's columns.
template <bool kTf32>
struct WeightSum {
  float exact = -0.f;  // Adding to -0 is free: the compiler drops it.
  // A float32 output would show it if it were divided by the sum of other weights than the product used.
  float as_used = -0.f;

  // Returns the weight for the product to use.
  FMHA_DEVICE float add(float weight) {
    exact += weight;
    if constexpr (kTf32) weight = ptx::from_bits(ptx::round_to_tf32(weight));
    as_used += weight;
    return weight;
  }
  FMHA_DEVICE void add(WeightSum other) { exact += other.exact, as_used += other.as_used; }
  FMHA_DEVICE void scale(float factor) { exact *= factor, as_used *= factor; }
};

// Weights are 2^(score - base), with scores in base 2. Any base gives the same softmax as long as nothing
// overflows, so a row's base is its maximum as of some earlier block, and most blocks look for no maximum.
template <DType kType, int kColumns, bool kTf32 = false>
class OnlineSoftmax {
 public:
  using Products = Accumulator<kColumns>;
  using Weights = Packed<kType, kColumns>;

  // For the 16 rows from `first_row` on. Those past the last are thrown away, and so need no mask.
  FMHA_DEVICE OnlineSoftmax(float scale, const Band& band, int first_row)
      : scale_(scale * kLog2E), mask_(band, {first_row, least(first_row + fragment::kWarpRows, band.rows)}) {}

  FMHA_DEVICE void add_first(Products& products, int block, Weights& weights) {
    float shrink[2];
    add_at_new_base(products, block, weights, shrink);
  }

  // `output` is the weighted sum of the earlier blocks' values, which must follow when the base moves.
  template <class Output>
  FMHA_DEVICE void add(Products& products, int block, Weights& weights, Output& output) {
    if (base_is_plain_ && !mask_.hides_some_of(block) && try_old_base(products, weights)) return;
    float shrink[2];
    add_at_new_base(products, block, weights, shrink);
    output.scale_rows(shrink);
  }

  // Gives the factors that normalise the output, and stores each row's log-sum-exp. A row that saw no key
  // gets 0 and -inf.
  FMHA_DEVICE void finish(float (&normalisers)[2], GlobalRows<float, 1> residual) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_sum(sum_[half].exact), used = kTf32 ? row_sum(sum_[half].as_used) : total;
      normalisers[half] = total == 0 ? 0 : ptx::reciprocal(used);
      const float log_sum_exp = (base_[half] + ptx::log2(total)) * kLn2;
      if (residual.has(half) && ptx::lane() % 4 == 0) *residual.row(half) = log_sum_exp;
    }
  }

 private:
  // Weights are positive, so a lane's sum bounds each of them. float16 would allow more, but a key that
  // outweighs all others should set the base: its weight is then 1, which rounds exactly.
  static constexpr float kLargestSum = 256;
  // Finite, so that a row with nothing visible yet computes no inf - inf.
  static constexpr float kLowestBase = -3.402823466e38f;

  FMHA_DEVICE bool try_old_base(const Products& products, Weights& weights) {
    WeightSum<kTf32> sum[2];
    weights.assign(products, [&](float product, int half) {
      return sum[half].add(ptx::exp2(score_above<kType>(base_[half], product, scale_)));
    });
    if (ptx::any_lane(fmaxf(sum[0].exact, sum[1].exact) > kLargestSum)) return false;
    sum_[0].add(sum[0]), sum_[1].add(sum[1]);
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
      sum_[half].scale(shrink[half]);
      base_[half] = base;
    }
    base_is_plain_ = !ptx::any_lane(fmaxf(fabsf(base_[0]), fabsf(base_[1])) > kLargestPlainScore);
    weights.assign(scores,
                   [&](float score, int half) { return sum_[half].add(ptx::exp2(score - base_[half])); });
  }

  float scale_;
  WarpMask<kColumns> mask_;
  float base_[2] = {kLowestBase, kLowestBase};
  // The two ways round scores differently, so a large base must stay with the one that found it.
  bool base_is_plain_ = false;
  WeightSum<kTf32> sum_[2];
};

}  // namespace fmha
