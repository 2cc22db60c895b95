// The scale of each output, for int8 MMAs. Their sums cannot take a scale for each block, so each weight is
// rounded to a whole number of steps of this one.
#pragma once

#include "gemm/codecs/formats.h"
#include "gemm/params/quantized.h"

namespace fmha {

constexpr float kLeastScale = 0x1p-126f;  // Its inverse is finite.

// A warp takes RoundedOperands::kWarpOutputs of one weight, from `first` on. The scale is the least that
// brings any code of any block within int8, so no code is read. It is NaN unless all of that is finite.
template <WeightFormat kFormat, int kBatchRuns>
FMHA_DEVICE void find_column_scales(const QuantizedJob& job, int weight, int first) {
  constexpr int kPairs = RoundedOperands::kWarpOutputs / 2, kCodes = 1 << kFormat.bits;
  const GlobalMatrix &scales = job.operands.scales, &extras = job.operands.extras;
  const int output = first + ptx::lane() % kPairs * 2;
  const auto at = [&](const GlobalMatrix& x, int row, int value_bytes) {
    const i64 own_row = i64(x.batches.at<kBatchRuns>(weight)) * x.rows + least(row, x.rows - 1);
    return x.data + (own_row * x.columns + least(output, x.columns - 2)) * value_bytes;
  };
  const auto affine_of = [&](int row) {
    constexpr int kScaleBytes = bytes_of(kFormat.scale_dtype), kExtraBytes = kFormat.extra_bytes();
    return affine_at<kFormat>(at(scales, row, kScaleBytes),
                              kExtraBytes ? at(extras, row, kExtraBytes) : nullptr,
                              [](auto* from) { return load_operand(from); });
  };

  FloatPair found = {kLeastScale, kLeastScale};
  if constexpr (kFormat.is_int8_by_channel()) {
    found = affine_of(0).scales;
  } else {
    // Zero times a value is NaN unless that is finite. `fmaxf` would drop a NaN.
    float ends[2] = {0, kCodes - 1};
    FloatPair faults = {};
    if constexpr (kFormat.codec == Codec::kFp8) {
      ends[0] = -448, ends[1] = 448;
    } else if constexpr (!kFormat.is_integer()) {
      const float* table = job.table + i64(job.table_batches.at<kBatchRuns>(weight)) * kCodes;
      ends[1] = 0;
#pragma unroll
      for (int code = 0; code < kCodes; ++code) {
        const float level = CodecOf<kFormat>::level(code, table);
        ends[0] = fminf(ends[0], level), ends[1] = fmaxf(ends[1], level);
        faults.x[0] = faults.x[1] = fmaf(level, 0, faults.x[0]);
      }
    }
#pragma unroll 8
    for (int row = ptx::lane() / kPairs; row < scales.rows; row += kWarpSize / kPairs) {
      const Affine affine = affine_of(row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (const float level : ends) {
          const float end = fmaf(level + affine.shifts.x[i], affine.scales.x[i], affine.offsets.x[i]);
          found.x[i] = fmaxf(found.x[i], fmaxf(end * (1.f / 127), end * (-1.f / 128)));
          faults.x[i] = fmaf(end, 0, faults.x[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int bit = kPairs; bit < kWarpSize; bit *= 2) {
        found.x[i] = fmaxf(found.x[i], ptx::shuffle_xor(found.x[i], bit));
        faults.x[i] += ptx::shuffle_xor(faults.x[i], bit);
      }
      found.x[i] += faults.x[i];
    }
  }
  if (ptx::lane() >= kPairs) return;
  *reinterpret_cast<FloatPair*>(job.rounded.scales_of(weight, job.n) + output) = found;
  *reinterpret_cast<FloatPair*>(job.rounded.inverses_of(weight, job.n) + output) = {1 / found.x[0],
                                                                                    1 / found.x[1]};
}

}  // namespace fmha
