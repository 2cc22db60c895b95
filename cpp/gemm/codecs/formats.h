// A codec for each format. A weight is `(level + shift) * scale + offset`. The level depends on its code
// alone, and the shift is an integer, so their sum is exact.
#pragma once

#include "base/operand.h"
#include "gemm/params/weight_format.h"
#include "tile/registers.h"

namespace fmha {

// Scales and extras are read for an even output and the next.
using FloatPair = Vector<float, 2>;
template <int kValueBytes>
using StoredPair = Conditional<kValueBytes == 4, FloatPair, Conditional<kValueBytes == 2, u32, u16>>;

constexpr int kExponentMask = 0x7f800000;  // Of a float32.
template <DType kType>
constexpr int kFractionBits = kType == DType::kFloat16 ? 10 : 7;

struct Affine {
  FloatPair scales, shifts = {}, offsets = {};
};

template <DType kType>
FMHA_DEVICE FloatPair widened(StoredPair<bytes_of(kType)> pair) {
  if constexpr (kType == DType::kFloat32) {
    return pair;
  } else {
    return {ptx::unpack<kType>(pair, 0), ptx::unpack<kType>(pair, 1)};
  }
}

template <DType kType>
FMHA_DEVICE u32 packed(FloatPair x) {
  return ptx::pack<kType>(x.x[0], x.x[1]);
}

FMHA_DEVICE FloatPair times(FloatPair x, float factor) { return {x.x[0] * factor, x.x[1] * factor}; }

FMHA_DEVICE FloatPair widened_e4m3(u16 pair) { return widened<DType::kFloat16>(ptx::e4m3_to_float16(pair)); }

// Integer conversions are slow, so the byte goes into the mantissa of 2^23.
FMHA_DEVICE float byte_as_float(u32 word, int byte) {
  return ptx::from_bits(ptx::byte_perm(word, 0x4b, 0x4550 + byte)) - 0x1p23f;
}

// Each has `level(code, table)` and `affine(scales, extras)`.
template <WeightFormat kFormat, Codec = kFormat.codec>
struct CodecOf;

template <DType kScales>
struct PlainScales {
  static FMHA_DEVICE Affine affine(StoredPair<bytes_of(kScales)> scales, u16) {
    return {widened<kScales>(scales)};
  }
};

struct IntegerLevels {
  static FMHA_DEVICE float level(int code, const float*) { return code; }
};

struct E2m1Levels {
  static constexpr int kUnit = 4;  // As in Levels.
  static FMHA_DEVICE float level(int code, const float*) {
    constexpr u32 kHalves = 0xc8643210;  // Twice each magnitude, a digit each.
    return (kHalves >> (code & 7) * 4 & 15) * (code & 8 ? -0.5f : 0.5f);
  }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kTable> : PlainScales<kFormat.scale_dtype> {
  static FMHA_DEVICE float level(int code, const float* table) { return load_operand(table + code); }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kInteger> : IntegerLevels {
  static FMHA_DEVICE Affine affine(auto scales, u16) {
    constexpr float kShift = -(1 << (kFormat.bits - 1));
    return {widened<kFormat.scale_dtype>(scales), {kShift, kShift}};
  }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kOffsets> : IntegerLevels {
  static FMHA_DEVICE Affine affine(auto scales, auto offsets) {
    return {widened<kFormat.scale_dtype>(scales), {}, widened<kFormat.scale_dtype>(offsets)};
  }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kZeroPoints> : IntegerLevels {
  static FMHA_DEVICE Affine affine(auto scales, u16 zero_points) {
    return {widened<kFormat.scale_dtype>(scales),
            {-byte_as_float(zero_points, 0), -byte_as_float(zero_points, 1)}};
  }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kFp8> : PlainScales<kFormat.scale_dtype> {
  static FMHA_DEVICE float level(int code, const float*) { return widened_e4m3(code).x[0]; }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kMxfp4> : E2m1Levels {
  // A scale is a float32's exponent. The least, 2^-127, becomes zero, as XLA flushes it. The product makes
  // NaN of the greatest.
  static FMHA_DEVICE Affine affine(u16 exponents, u16) {
    const auto scale = [&](int i) {
      const float power = ptx::from_bits(u32(exponents >> 8 * i & 0xff) << 23);
      return fmaf(power, 0, power);
    };
    return {{scale(0), scale(1)}};
  }
};

template <WeightFormat kFormat>
struct CodecOf<kFormat, Codec::kNvfp4> : E2m1Levels {
  static FMHA_DEVICE Affine affine(u16 stored_scales, FloatPair output_scales) {
    const FloatPair scales = widened_e4m3(stored_scales);
    return {{scales.x[0] * output_scales.x[0], scales.x[1] * output_scales.x[1]}};
  }
};

// From the addresses of a pair of scales and of a pair of extras. `load(pointer)` reads either.
template <WeightFormat kFormat, class Load>
FMHA_DEVICE Affine affine_at(const char* scales, const char* extras, Load load) {
  StoredPair<kFormat.extra_bytes()> own_extras = {};
  if constexpr (kFormat.extra_bytes() > 0)
    own_extras = load(reinterpret_cast<const decltype(own_extras)*>(extras));
  return CodecOf<kFormat>::affine(
      load(reinterpret_cast<const StoredPair<bytes_of(kFormat.scale_dtype)>*>(scales)), own_extras);
}

}  // namespace fmha
