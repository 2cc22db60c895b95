// The quantized matmul's epilogue: adds the bias to the float32 accumulators, rounds once, and stores.
#pragma once

#include "gemm/epilogue/exact_fallback.h"

namespace fmha {

using AccumVector = Vector<float, kEpilogueWidth>;

// The fixed order makes split-K deterministic.
template <class Read>
FMHA_DEVICE AccumVector sum_in_order(int count, Read read) {
  AccumVector total = read(0);
#pragma unroll 8
  for (int i = 1; i < count; ++i) {
    const AccumVector next = read(i);
#pragma unroll
    for (int j = 0; j < kEpilogueWidth; ++j) total.x[j] += next.x[j];
  }
  return total;
}

// For kEpilogueWidth columns of y, in any row. Construct it before the main loop, to prefetch the bias.
template <QuantizedTiling kTiling>
class QuantizedEpilogue {
  static constexpr DType kType = kTiling.dtype;
  static constexpr float kGain = kTiling.gain();

 public:
  FMHA_DEVICE QuantizedEpilogue(const QuantizedJob& job, int batch, int first_n)
      : job_(job), batch_(batch), first_n_(first_n) {
    if (!job.bias) return;
#pragma unroll
    for (int i = 0; i < kEpilogueWidth; ++i) {
      const i64 at =
          i64(job.bias_batches.at<kTiling.batch_runs>(batch)) * job.n + least(first_n + i, job.n - 1);
      bias_[i] = job.bias_dtype == DType::kFloat32 ? load_operand(static_cast<const u32*>(job.bias) + at)
                                                   : load_operand(static_cast<const u16*>(job.bias) + at);
    }
  }

  // `for_each(take)` calls `take(m, acc)` for each of the thread's rows. A weight that overflowed 16 bits
  // leaves an accumulator that is not finite, which is recomputed. That is a second loop, so that the usual
  // one has no branch between its loads.
  template <class ForEach>
  FMHA_DEVICE void finish(ForEach for_each) const {
    float zero = 0;  // Or NaN, if any accumulator is not finite.
    for_each([&](int m, AccumVector acc) {
#pragma unroll
      for (int i = 0; i < kEpilogueWidth; ++i) zero = fmaf(acc.x[i], 0, zero);
      store(m, acc);
    });
    if (zero == 0 || first_n_ >= job_.n) return;
    for_each([&](int m, AccumVector acc) { store(m, recomputed(m, acc)); });
  }

  FMHA_DEVICE void store_split_k_partial(int split, int m, AccumVector acc) const {
    if (first_n_ >= job_.n) return;
    *reinterpret_cast<AccumVector*>(job_.split_k_partials + job_.partial_index(split, batch_, m, first_n_)) =
        acc;
  }

 private:
  FMHA_DEVICE void store(int m, AccumVector acc) const {
#pragma unroll
    for (int i = 0; i < kEpilogueWidth; ++i) acc.x[i] = fmaf(acc.x[i], 1 / kGain, widened(bias_[i]));
    const Vector<u32, 2> pairs{ptx::pack<kType>(acc.x[0], acc.x[1]), ptx::pack<kType>(acc.x[2], acc.x[3])};
    u16* to = job_.y + (i64(batch_) * job_.m + m) * job_.n + first_n_;
    if (job_.n % kEpilogueWidth == 0) {
      if (first_n_ < job_.n) *reinterpret_cast<Vector<u32, 2>*>(to) = pairs;
      return;
    }
#pragma unroll
    for (int i = 0; i < kEpilogueWidth; ++i) {
      if (first_n_ + i < job_.n) to[i] = pairs.x[i / 2] >> i % 2 * 16;
    }
  }

  FMHA_DEVICE AccumVector recomputed(int m, AccumVector acc) const {
    const ExactFallback<kTiling> exact(job_, batch_, m);
#pragma unroll 1
    for (int i = 0; i < kEpilogueWidth; ++i) {
      float value = acc.x[0];
      if (!is_finite(value) && first_n_ + i < job_.n && exact.row_is_finite())
        value = exact.dot(first_n_ + i) * kGain;
      acc = {acc.x[1], acc.x[2], acc.x[3], value};  // A dynamic index would spill to local memory.
    }
    return acc;
  }

  FMHA_DEVICE float widened(u32 bits) const {
    if (job_.bias_dtype == DType::kFloat16) return ptx::unpack<DType::kFloat16>(bits, 0);
    return ptx::from_bits(job_.bias_dtype == DType::kFloat32 ? bits : bits << 16);
  }

  const QuantizedJob& job_;
  int batch_, first_n_;
  u32 bias_[kEpilogueWidth] = {};
};

}  // namespace fmha
