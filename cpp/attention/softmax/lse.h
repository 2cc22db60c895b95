// The end of a row's softmax: its sink, its normaliser and its residual.
#pragma once

#include "attention/params/split_kv.h"
#include "tile/registers.h"

namespace fmha {

template <Features kFeatures>
struct RowSoftmax {
  // Plain scores are in base 2, which costs nothing. Altered ones stay natural: a bias may be float32's
  // lowest.
  static constexpr bool kNatural = kFeatures.alters_scores();
  static constexpr float kToBase2 = kNatural ? kLog2E : 1, kFromNatural = kNatural ? 1 : kLog2E;
  // Finite, so that a row with nothing visible yet computes no inf - inf.
  static constexpr float kLowestBase = -3.402823466e38f;

  static FMHA_DEVICE float weight(float score, float base) { return ptx::exp2((score - base) * kToBase2); }

  const Extras& extras;
  int batch, query, head;
  RowTotals totals;

  // Adds the sink, and gives the factor that normalises the output. That is 0 for a row that saw no key and
  // has no sink. `length` is the batch's, in queries.
  FMHA_DEVICE float finish(int length) {
    float factor = kFeatures.dropout ? extras.kept_scale : 1;
    if constexpr (kFeatures.sinks) {
      const float sink = query < length
                             ? load_operand(extras.sinks + extras.head_index(batch, head)) * kFromNatural
                             : -ptx::infinity();
      const float base = fmaxf(totals.base, sink), shrink = weight(totals.base, base),
                  own = weight(sink, base);
      totals = {base, totals.exact * shrink + own, totals.as_used * shrink + own};
      factor *= shrink;
    }
    return totals.exact == 0 ? 0 : factor * ptx::reciprocal(totals.as_used);
  }

  // That factor without dropout's scale, which is at least 1, or else 0.
  static FMHA_DEVICE float unscaled(float factor, const Extras& extras) {
    return factor * ptx::reciprocal(fmaxf(extras.kept_scale, 1));
  }

  // The log-sum-exp, after `finish`.
  FMHA_DEVICE void store(float* lse) const {
    const i64 index = extras.query_index(batch, query, head);
    const float log_total = ptx::log2(totals.exact), base = totals.base;
    const float log_sum_exp = kNatural ? fmaf(log_total, kLn2, base) : (base + log_total) * kLn2;
    lse[index] = log_sum_exp;
    if (extras.lse_lo) {
      const float top = kNatural ? base : ptx::rounded_product(base, kLn2);
      extras.lse_lo[index] = totals.exact == 0 ? 0 : fmaf(log_total, kLn2, top - log_sum_exp);
    }
  }
};

}  // namespace fmha
