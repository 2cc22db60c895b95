// The end of a row's softmax: adds its sink, computes its normaliser, and stores its LSE (log-sum-exp).
#pragma once

#include "attention/params/split_kv.h"
#include "tile/registers.h"

namespace fmha {

template <Features kFeatures>
struct SoftmaxRow {
  // Plain scores are in base 2, which costs nothing. Altered ones stay in base e, since a bias may be
  // float32's lowest value, which would overflow.
  static constexpr bool kNatural = kFeatures.alters_scores();
  static constexpr float kToBase2 = kNatural ? kLog2E : 1, kFromNatural = kNatural ? 1 : kLog2E;
  // Finite, so that a row with nothing visible yet computes no inf - inf.
  static constexpr float kLowestMax = -3.402823466e38f;

  static FMHA_DEVICE float weight(float score, float row_max) {
    return ptx::exp2((score - row_max) * kToBase2);
  }

  const Extras& extras;
  int batch, query, head;
  RowTotals totals;

  // Before `finalize`, which adds the sink. fmaxf skips a score of NaN, but the sum does not.
  FMHA_DEVICE void store_max_score() const {
    const float top = totals.max_score * (kNatural ? 1 : kLn2), sum = totals.sum;
    const i64 index = extras.head_index(extras.result_batch<kFeatures>(batch), head) * extras.queries + query;
    extras.max_scores[index] = sum == 0 ? -ptx::infinity() : sum != sum && top != ptx::infinity() ? sum : top;
  }

  // Adds the sink, and returns the factor that normalises the output. That is 0 for a row that saw no key and
  // has no sink. `length` is the batch's query length.
  FMHA_DEVICE float finalize(int length) {
    float factor = kFeatures.dropout ? extras.kept_scale : 1;
    if constexpr (kFeatures.value_scale)
      factor *= load_operand(extras.value_scales + extras.head_index(batch, head));
    if constexpr (kFeatures.sinks) {
      const float sink = query < length
                             ? load_operand(extras.sinks + extras.head_index(batch, head)) * kFromNatural
                             : -ptx::infinity();
      const float row_max = fmaxf(totals.row_max, sink), rescale = weight(totals.row_max, row_max),
                  own = weight(sink, row_max);
      totals = {row_max, totals.sum * rescale + own, totals.rounded_sum * rescale + own, totals.max_score};
      factor *= rescale;
    }
    return totals.sum == 0 ? 0 : factor * ptx::reciprocal(totals.rounded_sum);
  }

  // That factor without dropout's scale. The scale is at least 1, or 0 if everything is dropped.
  static FMHA_DEVICE float unscaled(float factor, const Extras& extras) {
    return factor * ptx::reciprocal(fmaxf(extras.kept_scale, 1));
  }

  // After `finalize`. The LSE is in base e, and `lse_lo` gets its rounding error.
  FMHA_DEVICE void store_lse(float* array) const {
    const i64 index = extras.query_index(extras.result_batch<kFeatures>(batch), query, head);
    const float log_sum = ptx::log2(totals.sum), row_max = totals.row_max;
    const float lse = kNatural ? fmaf(log_sum, kLn2, row_max) : (row_max + log_sum) * kLn2;
    array[index] = lse;
    if (extras.lse_lo) {
      const float top = kNatural ? row_max : ptx::mul_rn(row_max, kLn2);
      extras.lse_lo[index] = totals.sum == 0 ? 0 : fmaf(log_sum, kLn2, top - lse);
    }
  }
};

}  // namespace fmha
