// Stands in for cpp/ptx/math.h.
#pragma once

#include "numbers.h"
#include "ptx/target.h"

namespace fmha::ptx {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

FMHA_DEVICE float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
FMHA_DEVICE u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }
FMHA_DEVICE float infinity() { return __builtin_inff(); }
FMHA_DEVICE float exp2(float x) { return flushed(exp2f(x)); }
FMHA_DEVICE float log2(float x) { return log2f(flushed(x)); }
FMHA_DEVICE float reciprocal(float x) { return flushed(1 / flushed(x)); }

FMHA_DEVICE float tanh_approx(float x) { return tanhf(x); }

FMHA_DEVICE float mul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

FMHA_DEVICE u32 round_to_tf32(float x) { return standin::round_to_tf32(x, kInstructionSet >= 90); }

template <DType kType>
FMHA_DEVICE u32 pack(float low, float high) {
  return standin::narrow(low, kType) | u32(standin::narrow(high, kType)) << 16;
}

template <DType kType>
FMHA_DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  const auto byte = [](float x) -> u32 {
    if (kType == DType::kInt8) return x != x ? 0 : int(rintf(fminf(fmaxf(x, -128), 127))) & 0xff;
    if (x != x) return 0x7f;
    const float size = fminf(fabsf(x), 448);
    const int exponent = greatest(int(to_bits(size) >> 23) - 127, -6);
    return (to_bits(x) >> 31 << 7) + (exponent + 6) * 8 + int(rintf(size * exp2f(3 - exponent)));
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

template <DType kType>
FMHA_DEVICE float unpack(u32 pair, int which) {
  return standin::widen(pair >> 16 * which, kType);
}

// The sum is first rounded to float32, which differs from the instruction only for an addend far below the
// product.
template <DType kType>
FMHA_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  const auto one = [&](int i) { return fmaf(unpack<kType>(a, i), unpack<kType>(b, i), unpack<kType>(c, i)); };
  return pack<kType>(one(0), one(1));
}

FMHA_DEVICE u32 e4m3_to_float16(u16 pair) {
  const auto value = [](int byte) {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.f;
    return (byte & 0x7f) == 0x7f ? __builtin_nanf("") : byte & 0x80 ? -size : size;
  };
  return pack<DType::kFloat16>(value(pair & 0xff), value(pair >> 8));
}

FMHA_DEVICE u16 half_of(u32 pair, int which) { return pair >> 16 * which; }

FMHA_DEVICE u32 pick_halves(u32 first, int i, u32 second, int j) {
  return half_of(first, i) | u32(half_of(second, j)) << 16;
}

FMHA_DEVICE u32 byte_perm(u32 low, u32 high, u32 digits) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i, digits >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> (digits & 7) * 8 & 0xff;
    picked |= (digits & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return picked;
}

FMHA_DEVICE u32 scaled_byte(u32 word, int byte, u32 factor, u32 base) {
  return (word >> 8 * byte & 0xff) * factor + base;
}

FMHA_DEVICE int dp4a(int sum, u32 a, u32 b) {
  for (int i = 0; i < 4; ++i)
    sum = u32(sum) + Element<DType::kInt8>(a >> 8 * i) * Element<DType::kInt8>(b >> 8 * i);
  return sum;
}

}  // namespace fmha::ptx
