// The online softmax with its tangent; docs/internals/tangent-kernel.md derives it.
#pragma once

#include "attention/params/tangent.h"
#include "attention/softmax/softmax.h"

namespace fmha {

// P = exp(S - row_max) and dP = P * (dS - center). Any center gives the same result, but only one near the
// row's mean of dS keeps a term common to the row out of dP, which is rounded. Like the row max, it may be
// stale.
template <DType kType, class Frag, Tangents kTangents, int kOutputColumns>
class OnlineTangent {
  static constexpr Features kFeatures = Frag::kFeatures;
  static constexpr bool kNatural = kFeatures.alters_scores();
  // Otherwise dS is one multiplication away from the GEMMs' result, and that is fused with its use.
  static constexpr bool kAltersTangent = kNatural || kTangents.scale || kTangents.adds_to_scores();
  using Row = SoftmaxRow<kFeatures>;
  using LinearFrag = ScoreFragment<kTangents.linear_terms(kFeatures), Frag::kColumns>;

 public:
  using Scores = typename Frag::Scores;
  using StagedBias = typename Frag::StagedBias;
  using Weights = FragmentA<kType, Frag::kColumns>;
  using Output = Accumulator<kOutputColumns>;

  FMHA_DEVICE OnlineTangent(const TangentJob& job, WorkTile work, int first_row, const Band& band)
      : frag_{job.primal.extras, work.batch, work.head, first_row},
        tangents_(job.tangents),
        scale_(job.primal.extras.scale_of<kFeatures>(work.batch, job.primal.scale)),
        d_scale_(kTangents.scale ? load_operand(job.tangents.scales + work.batch) : 0),
        length_(band.rows),
        mask_(band, frag_.own_rows()) {}

  // As in OnlineSoftmax.
  FMHA_DEVICE void load_ahead(Block block) {
    key_biases_.load(frag_, block);
    d_key_biases_.load(linear_frag(), block);
  }

  // `acc_S` is Q K^T. `acc_dS` is dQ K^T + Q dK^T, or anything if neither has a tangent.
  FMHA_DEVICE void add_first(Scores& acc_S, Scores& acc_dS, Block block, Weights& P, Weights& dP,
                             const StagedBias& bias) {
    alter(acc_S, acc_dS, block, bias);
    float rescale[2], shift[2];
    add_with_new_center(acc_S, acc_dS, block, P, dP, rescale, shift);
    drop(P, dP, block);
  }

  // `acc_O` is the earlier blocks' P V, and `acc_dO` their dP V + P dV.
  FMHA_DEVICE void add(Scores& acc_S, Scores& acc_dS, Block block, Weights& P, Weights& dP, Output& acc_O,
                       Output& acc_dO, const StagedBias& bias = {}) {
    alter(acc_S, acc_dS, block, bias);
    if (!max_is_small_ || mask_.is_partial(block) || !try_stale_center(acc_S, acc_dS, P, dP)) {
      float rescale[2], shift[2];
      add_with_new_center(acc_S, acc_dS, block, P, dP, rescale, shift);
      acc_O.scale_rows(rescale);
      acc_dO.for_each([&](float& x, int half, int slot) {
        x = fmaf(-shift[half], acc_O.at(half, slot), x * rescale[half]);
      });
    }
    drop(P, dP, block);
  }

  // Stores the LSE's tangent, and gives the output's, but for each row's normaliser.
  FMHA_DEVICE Output finalize(const Output& acc_O, const Output& acc_dO, float (&normalisers)[2],
                              float* d_lse) const {
    const Extras& extras = frag_.extras;
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(sum_[half]), d_sum = quad_sum(d_sum_[half]);
      const int query = frag_.row(half);
      SoftmaxRow<without_dropout()> row{
          extras, frag_.batch, query, frag_.head(half), {row_max_[half], sum, sum, 0}};
      const float normaliser = row.finalize(length_);
      // From the center to the mean. A sink has weight, and a tangent of zero.
      shift[half] = d_sum * normaliser - (kFeatures.sinks ? center_[half] * fmaf(-sum, normaliser, 1) : 0);
      if (query < frag_.rows() && ptx::lane() % 4 == 0)
        d_lse[extras.query_index(frag_.batch, query, row.head)] =
            fmaf(center_[half], sum, d_sum) * normaliser;
      normalisers[half] = kFeatures.dropout ? normaliser * extras.kept_scale : normaliser;
    }
    Output d_output = acc_dO;
    d_output.for_each([&](float& x, int half, int slot) { x = fmaf(-shift[half], acc_O.at(half, slot), x); });
    return d_output;
  }

 private:
  static constexpr float kLargestWeight = 32768;  // Of P and dP, in float16.

  static FMHA_CONSTEXPR Features without_dropout() {
    Features features = kFeatures;
    features.dropout = false;
    return features;
  }

  FMHA_DEVICE LinearFrag linear_frag() const {
    return {tangents_, frag_.batch, frag_.first_head, frag_.first_row};
  }

  FMHA_DEVICE void alter(Scores& acc_S, Scores& acc_dS, Block block, const StagedBias& bias) const {
    if constexpr (kAltersTangent) {
      acc_dS.for_each([&](float& x, int half, int slot) {
        x = kTangents.score_gemms() > 1 ? x * scale_ : 0;
        if constexpr (kTangents.scale) x = fmaf(acc_S.at(half, slot), d_scale_, x);
      });
    }
    ScoreSlopes<kType, Frag> slopes;
    if constexpr (kNatural)
      alter_scores<kType>(acc_S, frag_, block, scale_, key_biases_.values(), bias, slopes);
    if constexpr (kFeatures.softcap)
      acc_dS.for_each(
          [&](float& x, int half, int slot) { x *= slopes.cap.get(fragment::element(half, slot)); });
    if constexpr (kTangents.adds_to_scores()) {
      ScoreSlopes<kType, LinearFrag> unused;
      alter_scores<kType>(acc_dS, linear_frag(), block, 1, d_key_biases_.values(), {}, unused);
    }
    if constexpr (kFeatures.mods.score) slopes.mod.pull_back(acc_dS, frag_, block, false);
  }

  FMHA_DEVICE float centered(float dS, int half) const {
    return kAltersTangent ? dS - center_[half] : fmaf(dS, scale_, -center_[half]);
  }

  FMHA_DEVICE void drop(Weights& P, Weights& dP, Block block) const {
    if constexpr (kFeatures.dropout) {
      draw_dropout(frag_, block, [&](int element, bool kept) {
        if (!kept) P.clear(element), dP.clear(element);
      });
    }
  }

  FMHA_DEVICE bool try_stale_center(const Scores& acc_S, const Scores& acc_dS, Weights& P, Weights& dP) {
    Scores weights = acc_S, d_weights;
    float sum[2] = {sum_[0], sum_[1]}, d_sum[2] = {d_sum_[0], d_sum_[1]}, largest = 0;
    weights.for_each([&](float& x, int half, int slot) {
      x = kNatural ? Row::weight(x, row_max_[half])
                   : ptx::exp2(score_minus<kType>(row_max_[half], x, scale_ * kLog2E));
      // Where a bias or `score_mod` hides a cell, its tangent may be anything.
      const float dx = kNatural && x == 0 ? 0 : x * centered(acc_dS.at(half, slot), half);
      d_weights.x[fragment::element(half, slot)] = dx;
      sum[half] += x, d_sum[half] += dx;
      if constexpr (kType == DType::kFloat16) largest = fmaxf(largest, fabsf(dx));
    });
    P.assign(weights), dP.assign(d_weights);
    if (ptx::any_lane(sum[0] > most_sum_[0] || sum[1] > most_sum_[1] || largest > kLargestWeight))
      return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) sum_[half] = sum[half], d_sum_[half] = d_sum[half];
    return true;
  }

  // The row max and the center become those of all blocks so far, and `shift` is how far the center moves.
  FMHA_DEVICE void add_with_new_center(Scores& acc_S, Scores& acc_dS, Block block, Weights& P, Weights& dP,
                                       float (&rescale)[2], float (&shift)[2]) {
    if constexpr (!kNatural) acc_S.for_each([&](float& x, int, int) { x = ptx::mul_rn(x, scale_ * kLog2E); });
    if (mask_.is_partial(block)) mask_.cells(frag_, block).fill_masked(acc_S, -ptx::infinity());
    float top[2] = {row_max_[0], row_max_[1]};
    acc_S.for_each([&](float x, int half, int) { top[half] = fmaxf(top[half], x); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_max = quad_max(top[half]);
      rescale[half] = Row::weight(row_max_[half], row_max);
      row_max_[half] = row_max, sum_[half] *= rescale[half], d_sum_[half] *= rescale[half];
    }
    max_is_small_ =
        !ptx::any_lane(fmaxf(fabsf(row_max_[0]), fabsf(row_max_[1])) > kLargestPlainScore / Row::kToBase2);

    float added[2] = {}, moment[2] = {};
    acc_S.for_each([&](float& x, int half, int slot) {
      x = Row::weight(x, row_max_[half]);
      float& dS = acc_dS.x[fragment::element(half, slot)];
      dS = x == 0 ? 0 : dS;
      added[half] += x, moment[half] = fmaf(x, dS, moment[half]);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier = fmaf(center_[half], sum_[half], d_sum_[half]);
      const float total = quad_sum(sum_[half] + added[half]),
                  d_total = quad_sum(fmaf(moment[half], kAltersTangent ? 1 : scale_, earlier));
      const float center = total == 0 ? 0 : d_total * ptx::reciprocal(total);
      shift[half] = center - center_[half], center_[half] = center;
      d_sum_[half] = fmaf(-shift[half], sum_[half], d_sum_[half]);
      sum_[half] += added[half];
      // So the center is always the mean over at least a fifth of the row's weight.
      most_sum_[half] = sum_[half] + fminf(total, kLargestWeight);
    }
    acc_dS.for_each([&](float& x, int half, int slot) {
      x = acc_S.at(half, slot) * centered(x, half);
      d_sum_[half] += x;
    });
    P.assign(acc_S), dP.assign(acc_dS);
  }

  Frag frag_;
  const Extras& tangents_;
  float scale_, d_scale_;
  int length_;
  WarpMask<Frag> mask_;
  float row_max_[2] = {Row::kLowestMax, Row::kLowestMax}, center_[2] = {};
  bool max_is_small_ = false;  // As in OnlineSoftmax.
  // Of P and dP, over this lane's columns. Beyond `most_sum_`, the center is found again.
  float sum_[2] = {}, d_sum_[2] = {}, most_sum_[2] = {};
  KeyBiases<Frag> key_biases_{frag_};
  KeyBiases<LinearFrag> d_key_biases_{linear_frag()};
};

}  // namespace fmha
