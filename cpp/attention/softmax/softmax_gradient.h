// The backward kernels' elementwise work. `lse` and `delta` are functions of a cell's half and slot.
#pragma once

#include "attention/params/backward.h"
#include "attention/softmax/dropout.h"
#include "attention/softmax/mask.h"
#include "attention/softmax/score.h"
#include "tile/store.h"

namespace fmha {

// Whether some LSE is too large for the fast way to recompute P.
FMHA_DEVICE bool has_large_scores(const BackwardJob& job) {
  return ptx::uniform(job.scratch.header->has_large_scores);
}

template <DType kType, class Frag>
class SoftmaxGradient {
  static constexpr Features kFeatures = Frag::kFeatures;
  static constexpr bool kNatural = kFeatures.alters_scores();
  using Scores = typename Frag::Scores;

 public:
  FMHA_DEVICE SoftmaxGradient(const BackwardJob& job, const Frag& frag, Block block, float scale)
      : SoftmaxGradient(job, frag, block, scale, {frag, block}) {}
  FMHA_DEVICE SoftmaxGradient(const BackwardJob& job, const Frag& frag, Block block, float scale,
                              const KeyBiases<Frag>& loaded)
      : job_(job), frag_(frag), block_(block), scale_(scale), key_biases_(loaded) {}

  // Turns Q K^T, in place, into the forward pass's P before dropout.
  template <class Lse>
  FMHA_DEVICE void recompute_P(Scores& acc_S, const Lse& lse, const WarpMask<Frag>& mask, bool large_scores,
                               const typename Frag::StagedBias& bias = {}) {
    map_log_P(acc_S, lse, mask, large_scores, bias, [](float x) { return ptx::exp2(x); }, 0);
  }

  // Into its logarithm in base 2. With the branches behind it, a caller can mix the exponentials with its
  // work on dS.
  template <class Lse>
  FMHA_DEVICE void recompute_log_P(Scores& acc_S, const Lse& lse, const WarpMask<Frag>& mask,
                                   bool large_scores, const typename Frag::StagedBias& bias) {
    map_log_P(acc_S, lse, mask, large_scores, bias, [](float x) { return x; }, -ptx::infinity());
  }

  // Dropout on P, for a pass that computes only dV.
  FMHA_DEVICE void drop(Scores& P) const {
    if constexpr (kFeatures.dropout)
      draw_dropout(frag_, block_, [&](int i, bool kept) { P.x[i] = kept ? P.x[i] : 0; });
  }

  // Turns dP, in place, into the gradient of scale * Q K^T, and applies dropout to P.
  template <class Delta>
  FMHA_DEVICE void compute_dS(Scores& acc_dP, Scores& P, const Delta& delta,
                              bool adds_to_operands = true) const {
    pull_back_softmax(acc_dP, P, delta);
    pull_back_scores<kType>(acc_dP, frag_, block_, slopes_, adds_to_operands);
  }

  // The first half of `compute_dS`: P * (dP - delta), the gradient of the final scores.
  template <class Delta>
  FMHA_DEVICE void pull_back_softmax(Scores& acc_dP, Scores& P, const Delta& delta) const {
    const auto through_softmax = [&](int i, float dP) {
      acc_dP.x[i] = P.x[i] * (dP - delta(fragment::half_of(i), fragment::slot_of(i)));
    };
    if constexpr (kFeatures.dropout) {
      draw_dropout(frag_, block_, [&](int i, bool kept) {
        through_softmax(i, (kept ? acc_dP.x[i] : 0) * frag_.extras.kept_scale);
        P.x[i] = kept ? P.x[i] : 0;
      });
    } else {
      acc_dP.for_each(
          [&](float x, int half, int slot) { through_softmax(fragment::element(half, slot), x); });
    }
  }

  // Turns Q K^T into each score's derivative with respect to the scale. A masked cell's input may be NaN.
  FMHA_DEVICE void differentiate_by_scale(Scores& raw_S, const Scores& P) const {
    raw_S.for_each([&](float& x, int half, int slot) { x = P.at(half, slot) == 0 ? 0 : x; });
    pull_back_scores<kType>(raw_S, frag_, block_, slopes_, false);
  }

 private:
  template <class Lse, class Map>
  FMHA_DEVICE void map_log_P(Scores& acc_S, const Lse& lse, const WarpMask<Frag>& mask, bool large_scores,
                             const typename Frag::StagedBias& bias, Map map, float if_masked) {
    if constexpr (kNatural)
      alter_scores<kType>(acc_S, frag_, block_, scale_, key_biases_.values(), bias, slopes_);
    const float scale = kNatural ? kLog2E : scale_ * kLog2E;
    if (large_scores) {
      map_log_P_exactly(acc_S, scale, map);
    } else {
      acc_S.for_each(
          [&](float& x, int half, int slot) { x = map(score_minus<kType>(lse(half, slot), x, scale)); });
    }
    if (mask.is_partial(block_)) mask.cells(frag_, block_).fill_masked(acc_S, if_masked);
  }

  // When huge scores tie, the float32 LSE has no digits left for how many they are, but `lse_lo` does.
  template <class Map>
  FMHA_DEVICE void map_log_P_exactly(Scores& acc_S, float scale, Map map) const {
    const Extras& extras = frag_.extras;
    float lse, lse_lo;
    const auto load = [&](int query, int head) {
      const i64 index = extras.query_index(frag_.batch, least(query, extras.queries - 1), head);
      lse = load_operand(job_.lse + index);
      if (lse == -ptx::infinity()) lse = ptx::infinity();
      lse_lo = extras.lse_lo ? load_operand(extras.lse_lo + index) : 0;
    };
    const auto recover = [&](int half, int slot, float lse, float lse_lo) {
      float& x = acc_S.x[fragment::element(half, slot)];
      // Rounded just as the forward pass rounded it, a row's top score cancels exactly.
      const float score = kNatural ? x : ptx::mul_rn(ptx::mul_rn(x, scale), kLn2);
      const float exponent = score - lse - lse_lo;
      x = map(exponent > 0 ? 0 : exponent * kLog2E);
    };
    if constexpr (Frag::kTransposed) {
      // Each lane loads for one query. With loads for all its columns in flight, registers would spill.
#pragma unroll
      for (int slot = 0; slot < Frag::kColumns / 4; ++slot) {
        if (slot % 8 == 0) load(block_.index * Frag::kColumns + slot * 4 + ptx::lane(), frag_.head(0));
        const int lane = fragment::column(ptx::lane(), slot % 8);
        const float own = ptx::shuffle(lse, lane), lost = ptx::shuffle(lse_lo, lane);
        recover(0, slot, own, lost), recover(1, slot, own, lost);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load(frag_.row(half), frag_.head(half));
#pragma unroll
        for (int slot = 0; slot < Frag::kColumns / 4; ++slot) recover(half, slot, lse, lse_lo);
      }
    }
  }

  const BackwardJob& job_;
  Frag frag_;
  Block block_;
  float scale_;
  KeyBiases<Frag> key_biases_;
  ScoreSlopes<kType, Frag> slopes_;
};

// What dV is multiplied by in the epilogue.
template <Features kFeatures>
FMHA_DEVICE float value_gradient_scale(const BackwardJob& job) {
  return kFeatures.dropout ? job.extras.kept_scale : 1;
}

// Stores 16 rows of one of the stationary side's gradients, times `scale`.
template <DType kType, Pass kPass, int kDim, int kColumns>
FMHA_DEVICE void store_gradient(void* array, const BackwardJob& job, WorkTile work, int first_row,
                                int first_column, const Accumulator<kColumns>& acc, float scale) {
  constexpr DType kStored = kPass.in_splits ? DType::kFloat32 : kType;
  const GlobalRows<Element<kStored>, kDim> rows(array, job.gradient_extents, work.batch, first_row,
                                                work.head);
  store<kStored>(rows, first_column, acc, {scale, scale});
}

}  // namespace fmha
