// How a quantized weight, [inputs, outputs], is stored; see docs/reference/quantization.md.
#pragma once

#include "base/base.h"

namespace fmha {

// What codes and scales stand for; gemm/codecs/formats.h defines each.
enum class Codec { kTable, kInteger, kOffsets, kZeroPoints, kFp8, kMxfp4, kNvfp4 };

FMHA_CONSTEXPR const char* name_of(Codec codec) {
  const char* names[] = {"Codec::kTable", "Codec::kInteger", "Codec::kOffsets", "Codec::kZeroPoints",
                         "Codec::kFp8",   "Codec::kMxfp4",   "Codec::kNvfp4"};
  return names[int(codec)];
}

struct WeightFormat {
  // The block size of every weight with per-channel scales, so that all of them share a kernel.
  static constexpr int kWholeRow = 1 << 30;

  Codec codec;
  int bits;
  DType scale_dtype;  // kInt8 stands for the codec's own 8-bit float.
  int block_size;
  int skew;  // Each output's blocks start this many inputs before those of the output to its left.
  FMHA_FIELDS(WeightFormat, codec, bits, scale_dtype, block_size, skew);

  FMHA_CONSTEXPR bool has_table() const { return codec == Codec::kTable; }
  FMHA_CONSTEXPR bool is_integer() const { return codec == Codec::kInteger || is_asymmetric(); }
  FMHA_CONSTEXPR int codes_in_byte() const { return 8 / bits; }

  // Beside codes and scales, a weight may have one more array: offsets, zero points or output scales.
  FMHA_CONSTEXPR int extra_bytes() const {
    return codec == Codec::kOffsets ? bytes_of(scale_dtype)
           : codec == Codec::kNvfp4 ? 4
                                    : codec == Codec::kZeroPoints;
  }
  // Whether the extras are one for each block, and shift its weights. Otherwise they are a single row.
  FMHA_CONSTEXPR bool is_asymmetric() const {
    return codec == Codec::kOffsets || codec == Codec::kZeroPoints;
  }

  // Each aligned group of this many inputs, a power of two, shares a scale.
  FMHA_CONSTEXPR int scale_granularity() const { return (block_size | skew) & -(block_size | skew); }

  // Whether int8 MMAs take its codes as they are. Others are decoded and rounded; see `find_column_scales`.
  FMHA_CONSTEXPR bool is_int8_by_channel() const {
    return codec == Codec::kInteger && bits == 8 && block_size == kWholeRow;
  }

  // The most rows of scales that an aligned group of `inputs`, a power of two, can touch.
  FMHA_CONSTEXPR int scale_rows(int inputs) const {
    if (skew == 0 && (block_size % inputs == 0 || inputs % block_size == 0))
      return ceil_div(inputs, block_size);
    return ((skew ? 2 : 1) * (block_size - 1) + inputs - 1) / block_size + 1;
  }

  // Which of those rows holds the scale of input `first + input`.
  FMHA_CONSTEXPR int scale_row(int first, int input, int output) const {
    const u32 phase = u32(output) % block_size * skew % block_size;
    return (u32(first) % block_size + (input & -scale_granularity()) + phase) / block_size;
  }
};

}  // namespace fmha
