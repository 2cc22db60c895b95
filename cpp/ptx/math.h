// Scalar arithmetic and 16-bit conversions.
#pragma once

#include "core/base.h"

namespace fmha::ptx {

FMHA_DEVICE float infinity() { return __int_as_float(0x7f800000); }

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

template <DType kType>
FMHA_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kType == DType::kFloat16) {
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
    return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  }
}

}  // namespace fmha::ptx
