// The last step of a product: adds the bias to float32 sums, rounds them once, and stores them.
#pragma once

#include "gemm/epilogue/exact_sums.h"

namespace fmha {

using SumRun = Vector<float, kResultRun>;

// Adds `count` runs in a fixed order.
template <class Read>
FMHA_DEVICE SumRun add_runs(int count, Read read) {
  SumRun total = read(0);
#pragma unroll 8
  for (int i = 1; i < count; ++i) {
    const SumRun run = read(i);
#pragma unroll
    for (int j = 0; j < kResultRun; ++j) total.x[j] += run.x[j];
  }
  return total;
}

// One run of adjacent results, of any token. Made early, it has the bias by the time the sums are ready.
template <GemmTiling kTiling>
class ResultRun {
  static constexpr DType kType = kTiling.dtype;
  static constexpr float kGain = kTiling.gain();

 public:
  FMHA_DEVICE ResultRun(const GemmJob& job, int batch, int first) : job_(job), batch_(batch), first_(first) {
    if (!job.bias) return;
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) {
      const i64 at = i64(job.bias_batches.at<kTiling.batch_runs>(batch)) * job.results +
                     least(first + i, job.results - 1);
      bias_[i] = job.bias_dtype == DType::kFloat32 ? load_operand(static_cast<const u32*>(job.bias) + at)
                                                   : load_operand(static_cast<const u16*>(job.bias) + at);
    }
  }

  // `for_each(take)` calls `take(token, sums)` for each of the thread's tokens. A weight that 16 bits could
  // not decode leaves a sum that is not finite, and such sums are made again. That has a loop of its own, so
  // that the usual one has no branch between its loads.
  template <class ForEach>
  FMHA_DEVICE void finish(ForEach for_each) const {
    float zero = 0;  // Or NaN, after a sum that is not finite.
    for_each([&](int token, SumRun sums) {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) zero = fmaf(sums.x[i], 0, zero);
      store(token, sums);
    });
    if (zero == 0 || first_ >= job_.results) return;
    for_each([&](int token, SumRun sums) { store(token, mended(token, sums)); });
  }

  // For SumParts to finish.
  FMHA_DEVICE void store_part(int part, int token, SumRun sums) const {
    if (first_ >= job_.results) return;
    *reinterpret_cast<SumRun*>(job_.partial_sums + job_.partial_sum_index(part, batch_, token, first_)) =
        sums;
  }

 private:
  FMHA_DEVICE void store(int token, SumRun sums) const {
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) sums.x[i] = fmaf(sums.x[i], 1 / kGain, widened(bias_[i]));
    const Vector<u32, 2> pairs{ptx::pack<kType>(sums.x[0], sums.x[1]),
                               ptx::pack<kType>(sums.x[2], sums.x[3])};
    u16* to = job_.y + (i64(batch_) * job_.tokens + token) * job_.results + first_;
    if (job_.results % kResultRun == 0) {
      if (first_ < job_.results) *reinterpret_cast<Vector<u32, 2>*>(to) = pairs;
      return;
    }
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) {
      if (first_ + i < job_.results) to[i] = pairs.x[i / 2] >> i % 2 * 16;
    }
  }

  FMHA_DEVICE SumRun mended(int token, SumRun sums) const {
    const ExactSums<kTiling> exact(job_, batch_, token);
#pragma unroll 1
    for (int i = 0; i < kResultRun; ++i) {
      float sum = sums.x[0];
      if (!is_finite(sum) && first_ + i < job_.results && exact.token_is_finite())
        sum = exact.sum(first_ + i) * kGain;
      sums = {sums.x[1], sums.x[2], sums.x[3], sum};  // An index that varies would put them in local memory.
    }
    return sums;
  }

  FMHA_DEVICE float widened(u32 bits) const {
    if (job_.bias_dtype == DType::kFloat16) return ptx::unpack<DType::kFloat16>(bits, 0);
    return ptx::from_bits(job_.bias_dtype == DType::kFloat32 ? bits : bits << 16);
  }

  const GemmJob& job_;
  int batch_, first_;
  u32 bias_[kResultRun] = {};
};

}  // namespace fmha
