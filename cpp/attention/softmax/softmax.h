// Softmax over a row's blocks, one block at a time.
#pragma once

#include "attention/softmax/dropout.h"
#include "attention/softmax/lse.h"
#include "attention/softmax/mask.h"
#include "attention/softmax/score.h"
#include "tile/store.h"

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

// Weights are exp(score - base). Any base gives the same softmax as long as nothing overflows, so a row's
// base is its maximum as of some earlier block, and most blocks look for no maximum.
template <DType kType, class ScoreFragment, bool kTf32 = false>
class OnlineSoftmax {
  static constexpr Features kFeatures = ScoreFragment::kFeatures;
  using Row = RowSoftmax<kFeatures>;
  static constexpr bool kNatural = Row::kNatural;
  static constexpr float kToBase2 = Row::kToBase2;

 public:
  using Products = typename ScoreFragment::Scores;
  using StagedBias = typename ScoreFragment::StagedBias;
  using Weights = FragmentA<kType, ScoreFragment::kColumns>;

  // `band` is the batch's own. Rows past the array's last are thrown away, and so need no mask.
  FMHA_DEVICE OnlineSoftmax(const ScoreFragment& frag, const Band& band, float scale)
      : frag_(frag), scale_(scale * Row::kFromNatural), length_(band.rows), mask_(band, frag.own_rows()) {}

  FMHA_DEVICE void add_first(Products& products, Block block, Weights& weights, const StagedBias& bias = {}) {
    alter(products, block, bias);
    float shrink[2];
    add_at_new_base(products, block, weights, shrink);
    drop(weights, block);
  }

  // `output` is the weighted sum of the earlier blocks' values, which must follow when the base moves.
  template <class Output>
  FMHA_DEVICE void add(Products& products, Block block, Weights& weights, Output& output,
                       const StagedBias& bias = {}) {
    alter(products, block, bias);
    if (!base_is_plain_ || mask_.hides_some_of(block) || !try_old_base(products, weights)) {
      float shrink[2];
      add_at_new_base(products, block, weights, shrink);
      output.scale_rows(shrink);
    }
    drop(weights, block);
  }

  // Gives the factors that normalise the output, and stores each row's log-sum-exp.
  FMHA_DEVICE void finish(float (&normalisers)[2], float* lse) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row own = row(half);
      normalisers[half] = own.finish(length_);
      if (stores(half)) own.store(lse);
    }
  }

  // After `finish`, stores the output as it is before dropout's scale.
  template <class Rows, class Output>
  FMHA_DEVICE void store_unscaled(Rows to, int first_column, const Output& output,
                                  const float (&normalisers)[2]) const {
    store<kType>(to, first_column, output,
                 {Row::unscaled(normalisers[0], frag_.extras), Row::unscaled(normalisers[1], frag_.extras)});
  }

  // In place of `finish`, where other keys are yet to be merged in. `totals` is [slot, query, head].
  FMHA_DEVICE void leave_unfinished(RowTotals* totals, int slot) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row own = row(half);
      if (stores(half)) totals[frag_.extras.query_index(slot, own.query, own.head)] = own.totals;
    }
  }

 private:
  // Weights are positive, so a lane's sum bounds each of them. float16 would allow more, but a key that
  // outweighs all others should set the base: its weight is then 1, which rounds exactly.
  static constexpr float kLargestSum = 256;

  FMHA_DEVICE Row row(int half) const {
    const float exact = row_sum(sum_[half].exact), as_used = kTf32 ? row_sum(sum_[half].as_used) : exact;
    return {frag_.extras, frag_.batch, frag_.row(half), frag_.head(half), {base_[half], exact, as_used}};
  }
  FMHA_DEVICE bool stores(int half) const { return frag_.row(half) < frag_.rows() && ptx::lane() % 4 == 0; }

  FMHA_DEVICE void alter(Products& products, Block block, const StagedBias& bias) const {
    ScoreSlopes<kType, ScoreFragment> unused;
    if constexpr (kNatural) alter_scores<kType>(products, frag_, block, scale_, bias, unused);
  }

  FMHA_DEVICE void drop(Weights& weights, Block block) const {
    if constexpr (kFeatures.dropout) {
      draw_dropout(frag_, block, [&](int element, bool kept) {
        if (!kept) weights.clear(element);
      });
    }
  }

  FMHA_DEVICE bool try_old_base(const Products& products, Weights& weights) {
    WeightSum<kTf32> sum[2];
    weights.assign(products, [&](float product, int half) {
      if constexpr (kNatural && kType == DType::kFloat32)
        return sum[half].add(Row::weight(product, base_[half]));
      return sum[half].add(
          ptx::exp2(score_above<kType>(base_[half] * kToBase2, product, kNatural ? kLog2E : scale_)));
    });
    if (ptx::any_lane(fmaxf(sum[0].exact, sum[1].exact) > kLargestSum)) return false;
    sum_[0].add(sum[0]), sum_[1].add(sum[1]);
    return true;
  }

  FMHA_DEVICE void add_at_new_base(Products& scores, Block block, Weights& weights, float (&shrink)[2]) {
    // The scale goes before the mask and the maximum because it may be zero or negative.
    if constexpr (!kNatural)
      scores.for_each([&](float& score, int, int) { score = ptx::rounded_product(score, scale_); });
    if (mask_.hides_some_of(block)) mask_.fill_hidden(scores, frag_, block, -ptx::infinity());
    float top[2][2] = {{base_[0], base_[0]}, {base_[1], base_[1]}};  // Two chains a row hide the latency.
    scores.for_each(
        [&](float score, int half, int slot) { top[half][slot % 2] = fmaxf(top[half][slot % 2], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = row_max(fmaxf(top[half][0], top[half][1]));
      shrink[half] = Row::weight(base_[half], base);
      sum_[half].scale(shrink[half]);
      base_[half] = base;
    }
    base_is_plain_ = !ptx::any_lane(fmaxf(fabsf(base_[0]), fabsf(base_[1])) > kLargestPlainScore / kToBase2);
    weights.assign(scores,
                   [&](float score, int half) { return sum_[half].add(Row::weight(score, base_[half])); });
  }

  ScoreFragment frag_;
  float scale_;
  int length_;
  WarpMask<ScoreFragment> mask_;
  float base_[2] = {Row::kLowestBase, Row::kLowestBase};
  // The two ways round scores differently, so a large base must stay with the one that found it.
  bool base_is_plain_ = false;
  WeightSum<kTf32> sum_[2];
};

}  // namespace fmha
