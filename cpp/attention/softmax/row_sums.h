// Row sums of dS for a warp's 16 queries, in a pass with Q stationary. A row's sum would be zero but for
// rounding, a sink or dLSE.
#pragma once

#include "attention/softmax/key_center.h"
#include "attention/softmax/lse_delta.h"
#include "attention/softmax/softmax_gradient.h"

namespace fmha {

template <DType kType, class Frag>
class DsRowSums {
  static constexpr Features kFeatures = Frag::kFeatures;
  using Scores = typename Frag::Scores;
  using SoftmaxGrad = SoftmaxGradient<kType, Frag>;

 public:
  // The shift pass's work on one block. `raw_S`, the unscaled Q K^T, is needed only for the scale's gradient.
  template <class Delta>
  FMHA_DEVICE void add(const SoftmaxGrad& softmax_grad, Scores& acc_dP, Scores& P, Scores& raw_S,
                       const Delta& delta) {
    if constexpr (kFeatures.scale_gradient) {
      softmax_grad.differentiate_by_scale(raw_S, P);
      P.for_each([&](float x, int half, int slot) { means_[half] += x * raw_S.at(half, slot); });
    }
    softmax_grad.pull_back_softmax(acc_dP, P, delta);
    acc_dP.for_each([&](float x, int half, int slot) {
      sums_[half] += x;
      if constexpr (kFeatures.scale_gradient) scale_gradients_[half] += x * raw_S.at(half, slot);
    });
  }

  FMHA_DEVICE void store(const BackwardJob& job, WorkTile work, int first_row) const {
    if constexpr (kFeatures.key_flags) {
      if (job.is_flagged(work)) correct_delta(job, work, first_row);
    } else {
      store_sums(job, work, first_row);
    }
  }

  // For a pass that computes dQ with centered keys.
  template <class Operand>
  FMHA_DEVICE void add_rounded(const Operand& dS) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) sums_[fragment::half_of(i)] += dS.get(i);
  }

  template <int kDim, int kColumns>
  FMHA_DEVICE void remove_center(KeyCenter<kType, kDim> center, Accumulator<kColumns>& acc_dQ,
                                 int first_column) const {
    center.subtract_from(acc_dQ, first_column, {quad_sum(sums_[0]), quad_sum(sums_[1])});
  }

 private:
  FMHA_DEVICE void store_sums(const BackwardJob& job, WorkTile work, int first_row) const {
    const GlobalRows<float, kFeatures.scale_gradient ? 3 : 1> rows(job.qk_gradient, job.gradient_extents,
                                                                   work.batch, first_row, work.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment::row(ptx::lane(), half);
      const float found[] = {sums_[half], scale_gradients_[half], means_[half]};
#pragma unroll
      for (int i = 0; i < rows.kDim; ++i) {
        const float sum = quad_sum(found[i]);
        if (rows.has(row) && ptx::lane() % 4 == 0) rows.at(row)[i] = sum;
      }
    }
  }

  // Adds to delta the excess of a row's sum over its true value, as `_shift_pass` does in
  // jax_fmha/_attention/autodiff/cancellation.py.
  FMHA_DEVICE void correct_delta(const BackwardJob& job, WorkTile work, int first_row) const {
    const Extras& extras = job.extras;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_row + fragment::row(ptx::lane(), half);
      float error = quad_sum(sums_[half]);
      if (query >= extras.queries || ptx::lane() % 4 != 0) continue;
      const i64 index = extras.query_index(work.batch, query, work.head);
      const float lse = load_operand(job.lse + index);
      if (lse == -ptx::infinity()) continue;
      const float delta =
          job.scratch.lse_delta_of(work.batch, work.head)[lse_delta::offset(lse_delta::kDelta, query)];
      if (job.lse_gradient) error -= load_operand(job.lse_gradient + index);
      if (extras.sinks) {
        const float sink = load_operand(extras.sinks + extras.head_index(work.batch, work.head));
        error -= delta * ptx::exp2((sink - lse - load_operand(extras.lse_lo + index)) * kLog2E);
      }
      store_delta(job.scratch, work.batch, work.head, query, delta + error);
    }
  }

  float sums_[2] = {}, scale_gradients_[2] = {};
  float means_[2] = {};  // The P-weighted mean of d(score) / d(scale).
};

}  // namespace fmha
