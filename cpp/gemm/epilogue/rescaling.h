// From the sums of 8-bit MMAs to those of y: applies the zero points and scales of the rounded operands.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

// Construct it before the main loop, to prefetch them.
template <QuantizedTiling kTiling>
class Rescaling {
  static constexpr bool kIsInteger = kTiling.mma_dtype == DType::kInt8;

 public:
  FMHA_DEVICE Rescaling(const QuantizedJob& job, const QuantizedTile& tile, LaneCells cells, int thread) {
    const RowScale* rows =
        job.rounded.rows + i64(job.operands.x.batches.at<kTiling.batch_runs>(tile.batch)) * job.m;
    if (thread < kTiling.m) ptx::prefetch(rows + tile.rows.begin + thread);
    rows_ = rows + cells.m;
    if constexpr (kIsInteger)
      scales_ = *reinterpret_cast<const FloatPair*>(job.rounded.scales_of(tile.batch, job.n) + cells.n);
  }

  // Each output's weights must be summed, to take out what x's zero points add.
  template <int kK>
  FMHA_DEVICE void count(const RegisterOperand<DType::kInt8, kK>& weights) {
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) sums_[i % 2] = ptx::dp4a(sums_[i % 2], weights.x[i], 0x01010101);
  }

  template <int kM, class T>
  FMHA_DEVICE Accumulator<kM> applied(const Accumulator<kM, T>& acc) const {
    int sums[2];
#pragma unroll
    for (int half = 0; kIsInteger && half < 2; ++half) {
      sums[half] = sums_[half] + ptx::shuffle_xor(sums_[half], 1);
      sums[half] += ptx::shuffle_xor(sums[half], 2);
    }
    Accumulator<kM> found;
#pragma unroll
    for (int slot = 0; slot < kM / 4; ++slot) {
      const RowScale row = rows_[fragment::column(0, slot)];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = acc.at(half, slot);
        if constexpr (kIsInteger) sum = (acc.at(half, slot) - row.zero_point * sums[half]) * scales_.x[half];
        found.x[fragment::element(half, slot)] = sum * row.scale;
      }
    }
    return found;
  }

 private:
  const RowScale* rows_;
  FloatPair scales_;
  int sums_[2] = {};
};

}  // namespace fmha
