// From the sums of 8-bit MMAs to those of y: applies the zero points and scales of the rounded operands.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

// For one warpgroup. Construct it before the main loop, once all its warps are done with the last tile's.
template <QuantizedTiling kTiling>
class Rescaling {
  static constexpr bool kIsInteger = kTiling.mma_dtype == DType::kInt8;

 public:
  // `rows` is shared memory for the tile's.
  FMHA_DEVICE Rescaling(const QuantizedJob& job, const QuantizedTile& tile, LaneCells cells, RowScale* rows)
      : rows_(rows) {
    const i64 first =
        i64(job.operands.x.batches.at<kTiling.batch_runs>(tile.batch)) * job.m + tile.rows.begin;
#pragma unroll
    for (int i = 0; i < kTiling.m; i += kWarpgroupSize) {
      const int row = i + u32(ptx::thread_index()) % kWarpgroupSize;
      if (row < tile.rows.size())
        ptx::cp_async<sizeof(RowScale)>(rows + row, job.rounded.rows + first + row, true);
    }
    if constexpr (kIsInteger)
      scales_ = *reinterpret_cast<const FloatPair*>(job.rounded.scales_of(tile.batch, job.n) + cells.n);
  }

  // Each output's weights must be summed, to take out what x's zero points add.
  template <int kK>
  FMHA_DEVICE void count(const RegisterOperand<DType::kInt8, kK>& weights, NanMarks marks) {
    marks_.bits[0] |= marks.bits[0], marks_.bits[1] |= marks.bits[1];
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) sums_[i % 2] = ptx::dp4a(sums_[i % 2], weights.x[i], 0x01010101);
  }

  // After the main loop. A barrier must follow.
  FMHA_DEVICE void prepare() {
    ptx::cp_async_commit_and_wait();
#pragma unroll
    for (int half = 0; kIsInteger && half < 2; ++half) {
      for (int bit = 1; bit < 4; bit *= 2) sums_[half] += ptx::shuffle_xor(sums_[half], bit);
      if constexpr (kTiling.format.codec == Codec::kFp8)
        scales_.x[half] += quad_sum(marks_.found(half) ? ptx::infinity() * 0 : 0);
    }
  }

  template <int kM, class T>
  FMHA_DEVICE AccumVector total(const Accumulator<kM, T>& acc, int patch) const {
    const auto rows =
        *reinterpret_cast<const Vector<RowScale, 2>*>(rows_ + fragment::column(ptx::lane(), 2 * patch));
    AccumVector found;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const RowScale row = rows.x[i % 2];
      float sum = acc.x[4 * patch + i];
      if constexpr (kIsInteger)
        sum = (acc.x[4 * patch + i] - row.zero_point * sums_[i / 2]) * scales_.x[i / 2];
      found.x[i] = sum * row.scale;
    }
    return found;
  }

 private:
  const RowScale* rows_;
  FloatPair scales_;
  int sums_[2] = {};
  NanMarks marks_;
};

}  // namespace fmha
