// The online softmax of the forward kernels.
#pragma once

#include "attention/softmax/dropout.h"
#include "attention/softmax/lse.h"
#include "attention/softmax/mask.h"
#include "attention/softmax/score.h"

namespace fmha {

// The sum of a row's weights, over one lane's columns.
template <bool kTf32>
struct WeightSum {
  float exact = -0.f;  // Adding to -0 is free: the compiler drops it.
  // With TF32, P @ V uses rounded weights. Dividing by the exact sum would show in a float32 output.
  float rounded = -0.f;

  // Returns the weight for P @ V to use.
  FMHA_DEVICE float add(float weight) {
    exact += weight;
    if constexpr (kTf32) weight = ptx::from_bits(ptx::round_to_tf32(weight));
    rounded += weight;
    return weight;
  }
  FMHA_DEVICE void add(WeightSum other) { exact += other.exact, rounded += other.rounded; }
  FMHA_DEVICE void scale(float factor) { exact *= factor, rounded *= factor; }
};

// What turns a block's accumulators into Q K^T, for each of a lane's rows. The scales are positive.
struct ScoreMap {
  float scale[2], offset[2];

  FMHA_DEVICE ScoreMap times(float factor) const {
    return {{scale[0] * factor, scale[1] * factor}, {offset[0] * factor, offset[1] * factor}};
  }
  template <class Scores>
  FMHA_DEVICE void apply(Scores& acc_S) const {
    acc_S.for_each([&](float& x, int half, int) { x = fmaf(x, scale[half], offset[half]); });
  }
};

// P = exp(S - row_max). Any offset gives the same softmax as long as nothing overflows, so `row_max_` may be
// stale: it is the maximum as of some earlier block, and most blocks compute no maximum and rescale nothing.
// With `kMapped`, each block has a ScoreMap.
template <DType kType, class Frag, bool kTf32 = false, bool kMapped = false>
class OnlineSoftmax {
  static constexpr Features kFeatures = Frag::kFeatures;
  using Row = SoftmaxRow<kFeatures>;
  static constexpr bool kNatural = Row::kNatural;
  static constexpr float kToBase2 = Row::kToBase2;
  using KeyValues = typename KeyBiases<Frag>::Values;
  // `prepare` does these where they are slow and registers allow. A partial block whose mask is ready may
  // then use the stale max too.
  static constexpr bool kMaskAhead = kFeatures.has_block_mask() && !kFeatures.bias.count(),
                        kValuesAhead = Frag::kColumns <= 64;

 public:
  using Scores = typename Frag::Scores;
  using StagedBias = typename Frag::StagedBias;
  using Weights = FragmentA<kType, Frag::kColumns>;

  // `band` is this batch's. Rows past the array's end are never stored, and so need no mask.
  FMHA_DEVICE OnlineSoftmax(const Frag& frag, const Band& band, float scale)
      : frag_(frag), scale_(scale * Row::kFromNatural), length_(band.rows), mask_(band, frag.own_rows()) {}

  struct Prepared {
    Block block;
    KeyValues key_biases;
    CellMask mask;
    ScoreMap map;
  };

  // Each block takes these two and then an `add`. They need no scores, so they can overlap Q K^T.
  FMHA_DEVICE void load_ahead(Block block) { key_biases_.load(frag_, block); }
  FMHA_DEVICE Prepared prepare(Block block, const ScoreMap& map = {}) const {
    return {block, kValuesAhead ? key_biases_.values() : KeyValues{},
            kMaskAhead && mask_.is_partial(block) ? mask_.cells(frag_, block) : CellMask{}, map};
  }

  FMHA_DEVICE void add_first(Scores& acc_S, const Prepared& next, Weights& P, const StagedBias& bias = {}) {
    alter(acc_S, next, bias);
    float rescale[2];
    add_with_new_max(acc_S, next, P, rescale);
    drop(P, next.block);
  }

  // Computes the block's P, and rescales `acc_O` if the row max changes.
  template <class Output>
  FMHA_DEVICE void add(Scores& acc_S, const Prepared& next, Weights& P, Output& acc_O,
                       const StagedBias& bias = {}) {
    alter(acc_S, next, bias);
    if (!max_is_small_ || (!kMaskAhead && mask_.is_partial(next.block)) || !try_stale_max(acc_S, next, P)) {
      float rescale[2];
      add_with_new_max(acc_S, next, P, rescale);
      acc_O.scale_rows(rescale);
    }
    drop(P, next.block);
  }

  // Computes the factors that normalise the output, and stores each row's LSE.
  FMHA_DEVICE void finalize(float (&normalisers)[2], float* lse) const {
    Row own = own_row();
    if (kFeatures.max_score && stores(own)) own.store_max_score();
    const float normaliser = own.finalize(length_);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      normalisers[half] = ptx::shuffle(normaliser, ptx::lane() / 2 * 2 + half);
    if (stores(own)) own.store_lse(lse);
  }

  FMHA_DEVICE const Frag& frag() const { return frag_; }

  // In place of `finalize`, for one split of split-KV. Query 0 would have `partial_row`.
  FMHA_DEVICE void store_partial(const Partials& partials, int partial_row) const {
    const Row own = own_row();
    if (stores(own))
      partials.totals[frag_.extras.query_index(0, partial_row + own.query, own.head)] = own.totals;
  }

 private:
  // Weights are positive, so a lane's sum bounds each of them. float16 would allow more, but a key that
  // outweighs all others should set the row max: its weight is then 1, which rounds exactly.
  static constexpr float kLargestSum = 256;
  static constexpr float kRefusedExponent = 9;  // Its weight alone is well over that.

  FMHA_DEVICE RowTotals totals(int half) const {
    const float exact = quad_sum(row_sum_[half].exact),
                rounded = kTf32 ? quad_sum(row_sum_[half].rounded) : exact;
    const float top = kFeatures.max_score
                          ? fmaf(quad_max(ptx::from_bits(excess_[half])), kNatural ? kLn2 : 1, row_max_[half])
                          : 0;
    return {row_max_[half], exact, rounded, top};
  }
  // Four lanes share two rows. The even ones finish the first while the odd ones finish the second.
  FMHA_DEVICE Row own_row() const {
    const RowTotals first = totals(0), second = totals(1);
    const int half = ptx::lane() % 2;
    return {frag_.extras, frag_.batch, frag_.row(half), frag_.head(half), half ? second : first};
  }
  FMHA_DEVICE bool stores(const Row& own) const { return own.query < frag_.rows() && ptx::lane() % 4 < 2; }

  // Whether it holds for either of any lane's rows. Past a listed tile's end lie other examples' queries, or
  // stale data, which must not choose how this tile's weights are rounded.
  FMHA_DEVICE bool any_above(float limit, float first, float second) const {
    const auto own = [&](float x, int half) {
      return !kFeatures.listed || frag_.packed_row(half) < frag_.rows() * Frag::kHeads ? x : 0;
    };
    return ptx::any_lane(fmaxf(own(first, 0), own(second, 1)) > limit);
  }

  FMHA_DEVICE void fill_masked(Scores& acc_S, const Prepared& next) const {
    (kMaskAhead ? next.mask : mask_.cells(frag_, next.block)).fill_masked(acc_S, -ptx::infinity());
  }

  FMHA_DEVICE void alter(Scores& acc_S, const Prepared& next, const StagedBias& bias) const {
    ScoreSlopes<kType, Frag> unused;
    if constexpr (kNatural && kMapped) next.map.apply(acc_S);
    if constexpr (kNatural)
      alter_scores<kType>(acc_S, frag_, next.block, scale_,
                          kValuesAhead ? next.key_biases : key_biases_.values(), bias, unused);
  }

  FMHA_DEVICE void drop(Weights& P, Block block) const {
    if constexpr (kFeatures.dropout) {
      draw_dropout(frag_, block, [&](int element, bool kept) {
        if (!kept) P.clear(element);
      });
    }
  }

  FMHA_DEVICE bool try_stale_max(Scores& acc_S, const Prepared& next, Weights& P) {
    const ScoreMap scaled = next.map.times(scale_);
    if (kMaskAhead && mask_.is_partial(next.block)) {
      // The scale must keep -inf as it is.
      const float scale = kMapped ? fminf(scaled.scale[0], scaled.scale[1]) : scale_;
      if (!kNatural && (kMapped ? ptx::any_lane(!(scale > 0x1p-126f)) : !(scale > 0x1p-126f))) return false;
      fill_masked(acc_S, next);
    }
    WeightSum<kTf32> sum[2];
    P.assign(acc_S, [&](float score, int half) {
      const float exponent =
          kMapped && !kNatural ? fmaf(score, scaled.scale[half], scaled.offset[half] - row_max_[half])
          : kNatural && kType == DType::kFloat32
              ? (score - row_max_[half]) * kToBase2
              : score_minus<kType>(row_max_[half] * kToBase2, score, kNatural ? kLog2E : scale_);
      if constexpr (kFeatures.max_score) excess_[half] = greatest(excess_[half], int(ptx::to_bits(exponent)));
      return sum[half].add(ptx::exp2(exponent));
    });
    if (any_above(kLargestSum, sum[0].exact, sum[1].exact)) return false;
    row_sum_[0].add(sum[0]), row_sum_[1].add(sum[1]);
    return true;
  }

  // An exponent that large is from this very block, whose maximum is in `row_max` with no rounding.
  FMHA_DEVICE void rebase_excess(int half, float row_max) {
    const float excess = ptx::from_bits(excess_[half]),
                left = fmaf(row_max_[half] - row_max, kToBase2, excess);
    excess_[half] = excess < kRefusedExponent && left > 0 ? ptx::to_bits(left) : 0;
  }

  FMHA_DEVICE void add_with_new_max(Scores& acc_S, const Prepared& next, Weights& P, float (&rescale)[2]) {
    // The scale goes before the mask and the maximum because it may be zero or negative.
    if constexpr (!kNatural && kMapped) next.map.times(scale_).apply(acc_S);
    if constexpr (!kNatural && !kMapped)
      acc_S.for_each([&](float& score, int, int) { score = ptx::mul_rn(score, scale_); });
    if (mask_.is_partial(next.block)) fill_masked(acc_S, next);
    // Two dependency chains for each row hide the latency.
    float top[2][2] = {{row_max_[0], row_max_[0]}, {row_max_[1], row_max_[1]}};
    acc_S.for_each(
        [&](float score, int half, int slot) { top[half][slot % 2] = fmaxf(top[half][slot % 2], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_max = quad_max(fmaxf(top[half][0], top[half][1]));
      rescale[half] = Row::weight(row_max_[half], row_max);
      row_sum_[half].scale(rescale[half]);
      if constexpr (kFeatures.max_score) rebase_excess(half, row_max);
      row_max_[half] = row_max;
    }
    max_is_small_ = !any_above(kLargestPlainScore / kToBase2, fabsf(row_max_[0]), fabsf(row_max_[1]));
    P.assign(acc_S,
             [&](float score, int half) { return row_sum_[half].add(Row::weight(score, row_max_[half])); });
  }

  Frag frag_;
  float scale_;
  int length_;
  WarpMask<Frag> mask_;
  float row_max_[2] = {Row::kLowestMax, Row::kLowestMax};
  // `try_stale_max` rounds scores differently from `add_with_new_max`, which matters once the max is large.
  bool max_is_small_ = false;
  WeightSum<kTf32> row_sum_[2];
  // For the max score: the bits of this lane's largest exponent, or 0. Positive floats compare like their
  // bits, and Hopper finds the greatest of three integers in one instruction.
  int excess_[2] = {};
  KeyBiases<Frag> key_biases_{frag_};
};

}  // namespace fmha
