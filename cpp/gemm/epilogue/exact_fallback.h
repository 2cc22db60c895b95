// Recomputes elements of y with weights decoded in float32, as `dequantize` does it.
//
// One thread reads everything from global memory, so this is only for what overflows the fast decoder.
#pragma once

#include "gemm/codecs/levels.h"

namespace fmha {

FMHA_DEVICE bool is_finite(float x) { return fabsf(x) < ptx::infinity(); }

template <QuantizedTiling kTiling>
class ExactFallback {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr int kCodesInByte = kFormat.codes_in_byte();

 public:
  FMHA_DEVICE ExactFallback(const QuantizedJob& job, int batch, int m) : job_(job), batch_(batch), m_(m) {}

  // If x's row is not, neither is any result in that row. This check is far cheaper than a `dot`.
  FMHA_DEVICE bool row_is_finite() const {
    bool finite = true;
#pragma unroll 1
    for (int k = 0; finite && k < job_.k; k += 8) {
      const auto values =
          load_operand(reinterpret_cast<const Vector<u32, 4>*>(at<u16>(job_.operands.x, m_, k)));
#pragma unroll
      for (int i = 0; i < 8; ++i) finite &= is_finite(ptx::unpack<kType>(values.x[i / 2], i % 2));
    }
    return finite;
  }

  FMHA_DEVICE float dot(int n) const {
    const GlobalMatrix& codes = job_.operands.codes;
    const int end = least(job_.k, kTiling.transposed ? codes.columns : codes.rows * kCodesInByte);
    double total = 0;  // One long float32 sum would lose more than the main loop's many short ones.
#pragma unroll 1
    for (int k = 0; k < end && total == total; ++k) {
      const float x = ptx::unpack<kType>(load_operand(at<u16>(job_.operands.x, m_, k)), 0);
      // The last nibble may be padding, whose weight may overflow.
      if (!kTiling.transposed && kCodesInByte == 2 && k == end - 1 && x == 0) break;
      total += x * (kTiling.transposed ? weight(n, k) : weight(k, n));
    }
    return total;
  }

 private:
  FMHA_DEVICE float weight(int input, int output) const {
    // nvcc calls a member function at run time only on a local copy.
    constexpr WeightFormat kLocalFormat = kFormat;
    const QuantizedOperands<GlobalMatrix>& operands = job_.operands;
    const int byte = *at<unsigned char>(operands.codes, floor_div(input, kCodesInByte), output);
    const int code = kCodesInByte == 1 ? byte : input % 2 ? byte & 15 : byte >> 4;
    const int row = kLocalFormat.scale_row(0, input, output);
    constexpr int kScaleBytes = bytes_of(kFormat.scale_dtype), kExtraBytes = kFormat.extra_bytes();
    const Affine affine =
        affine_at<kFormat>(at<char>(operands.scales, row, output & ~1, kScaleBytes),
                           kExtraBytes ? at<char>(operands.extras, row, output & ~1, kExtraBytes) : nullptr,
                           [](auto* from) { return load_operand(from); });
    const auto own = [&](FloatPair pair) { return output % 2 ? pair.x[1] : pair.x[0]; };
    const float level = CodecOf<kFormat>::level(code, table_of<kTiling>(job_, batch_));
    const float weight = fmaf(level + own(affine.shifts), own(affine.scales), own(affine.offsets));
    return ptx::unpack<kType>(ptx::pack<kType>(weight, 0), 0);
  }

  // Clamps the row, since the handler checks every operand's columns but not its rows.
  template <class T>
  FMHA_DEVICE const T* at(const GlobalMatrix& matrix, int row, int column,
                          int value_bytes = sizeof(T)) const {
    const i64 first_row = i64(matrix.batches.at<kTiling.batch_runs>(batch_)) * matrix.rows;
    const i64 index = (first_row + least(row, matrix.rows - 1)) * matrix.columns + column;
    return reinterpret_cast<const T*>(matrix.data + index * value_bytes);
  }

  const QuantizedJob& job_;
  int batch_, m_;
};

}  // namespace fmha
