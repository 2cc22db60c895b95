// Scalar arithmetic and conversions.
#pragma once

#include "base/base.h"
#include "ptx/target.h"

namespace fmha::ptx {

FMHA_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
FMHA_DEVICE u32 to_bits(float x) { return __float_as_uint(x); }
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

// Accurate to about 11 bits, as many as float16 has. Before sm_75 it is the exact function.
FMHA_DEVICE float tanh_approx(float x) {
  if constexpr (kInstructionSet < 75)
    return tanhf(x);
  else
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A multiplication that is never fused into an FMA.
FMHA_DEVICE float mul_rn(float a, float b) { return __fmul_rn(a, b); }

// Rounds to nearest, and returns the bits. The tensor core itself would truncate.
FMHA_DEVICE u32 round_to_tf32(float x) {
  u32 bits;
  if constexpr (kInstructionSet >= 90) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));  // One instruction, where cvt.rna takes two.
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  }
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

// Rounds four values to the nearest of int8 or, from sm_89 on, of e4m3. Those past its range saturate, and in
// int8 a NaN gives zero.
template <DType kType>
FMHA_DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  u32 word;
  if constexpr (kType == DType::kInt8) {
    asm("{.reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
        : "=r"(word)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  } else {
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  }
  return word;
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

// a * b + c for both values of 16-bit pairs.
template <DType kType>
FMHA_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  if constexpr (kType == DType::kFloat16 && kInstructionSet >= 70) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  } else if constexpr (kInstructionSet >= 80) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  } else {
    const auto one = [&](int i) {
      return fmaf(unpack<kType>(a, i), unpack<kType>(b, i), unpack<kType>(c, i));
    };
    return pack<kType>(one(0), one(1));
  }
}

// A pair of 8-bit floats as a pair of float16 values.
FMHA_DEVICE u32 e4m3_to_float16(u16 pair) {
  u32 wide;
  if constexpr (kInstructionSet >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    // Under float16's exponent, the bits are the value over 256. Only a NaN's carry into its top bit.
    constexpr u32 k256 = 0x5c005c00;
    const u32 bytes = __byte_perm(pair, 0, 0x1404), sizes = bytes >> 1 & 0x3f803f80;
    wide = multiply_add<DType::kFloat16>((bytes & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000),
                                         k256, 0x80008000);
  }
  return wide;
}

// The low (0) or high (1) half of a pair. Unlike a shift or a prmt, ptxas can fold it into the operand of a
// 16-bit instruction.
FMHA_DEVICE u16 half_of(u32 pair, int which) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  return halves[which];
}

// Such a half of each of two pairs, as a pair.
FMHA_DEVICE u32 pick_halves(u32 first, int i, u32 second, int j) {
  asm("mov.b32 %0, {%1, %2};" : "=r"(first) : "h"(half_of(first, i)), "h"(half_of(second, j)));
  return first;
}

// prmt: each hexadecimal digit of `digits` picks a byte, 0 to 3 from `low` and 4 to 7 from `high`. With 8
// added, it repeats that byte's top bit.
FMHA_DEVICE u32 byte_perm(u32 low, u32 high, u32 digits) {
  u32 picked;  // In place, it makes the ptxas of CUDA 13.5 serialise a wgmma that takes the result.
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(digits));
  return picked;
}

// One byte of `word`, times a `factor` below 256, plus `base`: a single instruction on most GPUs.
FMHA_DEVICE u32 scaled_byte(u32 word, int byte, u32 factor, u32 base) {
  if constexpr (kInstructionSet >= 61) {
    asm("dp4a.u32.u32 %0, %0, %1, %2;" : "+r"(word) : "r"(factor << 8 * byte), "r"(base));
    return word;
  } else {
    return (word >> 8 * byte & 0xff) * factor + base;
  }
}

// `sum` plus the dot product of four signed bytes. It wraps on overflow.
FMHA_DEVICE int dp4a(int sum, u32 a, u32 b) {
  if constexpr (kInstructionSet >= 61) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  } else {
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8)
      sum = u32(sum) + (int(a << shift) >> 24) * (int(b << shift) >> 24);
  }
  return sum;
}

}  // namespace fmha::ptx
