// Scalar arithmetic and conversions.
#pragma once

#include "core/base.h"
#include "ptx/target.h"

namespace fmha::ptx {

FMHA_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
FMHA_DEVICE float infinity() { return from_bits(0x7f800000); }

FMHA_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FMHA_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FMHA_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A product that is rounded, and never fused with a following addition.
FMHA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// The nearest float with 10 bits of fraction, as its bits. Left to itself, the tensor core would truncate.
FMHA_DEVICE u32 round_to_tf32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Rounds two values to the nearest of a 16-bit type.
template <DType kType>
FMHA_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kInstructionSet < 80 && kType == DType::kFloat16) {
    asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else if constexpr (kInstructionSet < 80) {
    const auto rounded = [](float x) {
      const u32 bits = __float_as_uint(x);
      return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    pair = rounded(low) | rounded(high) << 16;
  } else if constexpr (kType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The low (0) or high (1) value of a pair.
template <DType kType>
FMHA_DEVICE float unpack(u32 pair, int which) {
  if constexpr (kType == DType::kFloat16) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(pair >> 16 * which)));
    return x;
  } else {
    return from_bits(which ? pair & 0xffff0000u : pair << 16);
  }
}

}  // namespace fmha::ptx
