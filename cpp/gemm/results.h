// The last step of a product: adds the bias to float32 sums, rounds them once, and stores them.
#pragma once

#include "core/gemm.h"
#include "core/operand.h"
#include "tile/registers.h"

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
template <DType kType, int kBatchRuns>
class ResultRun {
 public:
  FMHA_DEVICE ResultRun(const GemmJob& job, int batch, int first) : job_(job), batch_(batch), first_(first) {
    if (!job.bias) return;
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) {
      const i64 at =
          i64(job.bias_batches.at<kBatchRuns>(batch)) * job.results + least(first + i, job.results - 1);
      bias_[i] = job.bias_dtype == DType::kFloat32 ? load_operand(static_cast<const u32*>(job.bias) + at)
                                                   : load_operand(static_cast<const u16*>(job.bias) + at);
    }
  }

  FMHA_DEVICE void store(int token, SumRun sums) const {
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) sums.x[i] += widened(bias_[i]);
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

  // For SumParts to finish.
  FMHA_DEVICE void store_part(int part, int token, SumRun sums) const {
    if (first_ >= job_.results) return;
    *reinterpret_cast<SumRun*>(job_.partial_sums + job_.partial_sum_index(part, batch_, token, first_)) =
        sums;
  }

 private:
  FMHA_DEVICE float widened(u32 bits) const {
    if (job_.bias_dtype == DType::kFloat16) return ptx::unpack<DType::kFloat16>(bits, 0);
    return ptx::from_bits(job_.bias_dtype == DType::kFloat32 ? bits : bits << 16);
  }

  const GemmJob& job_;
  int batch_, first_;
  u32 bias_[kResultRun] = {};
};

}  // namespace fmha
