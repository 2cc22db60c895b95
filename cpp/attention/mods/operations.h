// The operations of a generated function, with the meaning that JAX gives them. Each is an object, so that
// the function can be run on other things than numbers. Values are bools, integers and float32.
#pragma once

#include "tile/registers.h"

namespace fmha::op {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using i32 = int;
using f32 = float;
using fmha::i64, fmha::u16, fmha::u32, fmha::u64;

// These are only stored, or rounded to.
template <DType kType>
struct Narrow {
  u16 bits;
};
using f16 = Narrow<DType::kFloat16>;
using bf16 = Narrow<DType::kBFloat16>;

template <class T>
constexpr bool kIsFloat = T(0.5f) == 0.5f;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBits = sizeof(T) * 8;
template <class T>
constexpr T kGreatest = T(~0ull >> (64 - kBits<T> + kIsSigned<T>));
template <class T>
constexpr T kLeast = kIsSigned<T> ? T(-i64(kGreatest<T>) - 1) : T(0);

// Unsigned arithmetic wraps round, as JAX's does for all integers.
template <class T>
FMHA_DEVICE auto wrapping(T x) {
  if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x);
  }
}
template <class T>
FMHA_DEVICE bool shifts_out(T count) {
  return wrapping(count) >= kBits<T>;
}

#define FMHA_ON_FLOATS(result, ...) \
  FMHA_DEVICE auto operator()(__VA_ARGS__) const { return result; }
#define FMHA_ON_ANY(result, ...) \
  template <class T>             \
  FMHA_ON_FLOATS(result, __VA_ARGS__)
#define FMHA_BINARY(name, on_integers, on_floats) \
  struct name {                                   \
    FMHA_ON_ANY(T(on_integers), T a, T b)         \
    FMHA_ON_FLOATS(on_floats, float a, float b)   \
  };
#define FMHA_GENERIC(name, result, ...) \
  struct name {                         \
    FMHA_ON_ANY(result, __VA_ARGS__)    \
  };
#define FMHA_FLOAT(name, result, ...)   \
  struct name {                         \
    FMHA_ON_FLOATS(result, __VA_ARGS__) \
  };
#define FMHA_LIBRARY(name) FMHA_FLOAT(name, name##f(x), float x)

// clang-format off
FMHA_BINARY(add, wrapping(a) + wrapping(b), a + b)
FMHA_BINARY(sub, wrapping(a) - wrapping(b), a - b)
FMHA_BINARY(mul, wrapping(a) * wrapping(b), ptx::mul_rn(a, b))
FMHA_BINARY(div, b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? T(0 - wrapping(a)) : T(a / b), a / b)
FMHA_BINARY(rem, b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b), fmodf(a, b))
FMHA_BINARY(min, a < b ? a : b, a < b || a != a ? a : b)
FMHA_BINARY(max, a > b ? a : b, a > b || a != a ? a : b)

FMHA_GENERIC(same, x, T x)
FMHA_GENERIC(select, which ? if_true : if_false, bool which, T if_false, T if_true)
FMHA_GENERIC(lt, a < b, T a, T b)
FMHA_GENERIC(le, a <= b, T a, T b)
FMHA_GENERIC(eq, a == b, T a, T b)
FMHA_GENERIC(bit_and, T(a & b), T a, T b)
FMHA_GENERIC(bit_or, T(a | b), T a, T b)
FMHA_GENERIC(bit_xor, T(a ^ b), T a, T b)
FMHA_GENERIC(shift_left, T(shifts_out(b) ? 0 : wrapping(a) << b), T a, T b)
FMHA_GENERIC(shift_right_logical, T(shifts_out(b) ? 0 : (u64(a) & ~0ull >> (64 - kBits<T>)) >> b), T a, T b)
FMHA_GENERIC(shift_right_arithmetic,
             T(i64(u64(a) << (64 - kBits<T>)) >> (64 - kBits<T>) >> (shifts_out(b) ? 63 : b)), T a, T b)

FMHA_FLOAT(neg, -x, float x)
FMHA_FLOAT(abs, fabsf(x), float x)
FMHA_FLOAT(fma, fmaf(a, b, c), float a, float b, float c)
FMHA_FLOAT(pow, powf(a, b), float a, float b)
FMHA_FLOAT(atan2, atan2f(a, b), float a, float b)
FMHA_LIBRARY(floor) FMHA_LIBRARY(ceil) FMHA_LIBRARY(round) FMHA_LIBRARY(rint)
FMHA_LIBRARY(sqrt) FMHA_LIBRARY(cbrt) FMHA_LIBRARY(erf) FMHA_LIBRARY(erfc)
FMHA_LIBRARY(exp) FMHA_LIBRARY(exp2) FMHA_LIBRARY(expm1) FMHA_LIBRARY(log) FMHA_LIBRARY(log2) FMHA_LIBRARY(log1p)
FMHA_LIBRARY(sin) FMHA_LIBRARY(cos) FMHA_LIBRARY(tan) FMHA_LIBRARY(asin) FMHA_LIBRARY(acos) FMHA_LIBRARY(atan)
FMHA_LIBRARY(sinh) FMHA_LIBRARY(cosh) FMHA_LIBRARY(tanh) FMHA_LIBRARY(asinh) FMHA_LIBRARY(acosh) FMHA_LIBRARY(atanh)

// Faster forms, for values that depend on the score, which is inexact anyway. A function of indices alone
// keeps full precision, since it may choose a bucket. A kernel may use an approximate tanh.
FMHA_FLOAT(score_div, ptx::mul_rn(a, ptx::reciprocal(b)), float a, float b)
FMHA_FLOAT(score_tanh, tanhf(x), float x)
// clang-format on

template <class T, u64 kValueBits>
struct constant {
  FMHA_DEVICE T operator()() const {
    if constexpr (kIsFloat<T>) {
      return ptx::from_bits(kValueBits);
    } else {
      return T(kValueBits);
    }
  }
};

template <class To>
struct convert {
  template <class From>
  FMHA_DEVICE To operator()(From x) const {
    if constexpr (kIsFloat<From> && !kIsFloat<To> && kGreatest<To> > 1) {
      return x != x                      ? 0
             : x <= float(kLeast<To>)    ? kLeast<To>
             : x >= float(kGreatest<To>) ? kGreatest<To>
                                         : To(x);
    } else {
      return To(x);
    }
  }
};

template <class To>
struct bit_cast {
  FMHA_ON_ANY(__builtin_bit_cast(To, x), T x)
};

template <class T>
FMHA_DEVICE T widened(T x) {
  return x;
}
template <DType kType>
FMHA_DEVICE float widened(Narrow<kType> x) {
  return ptx::unpack<kType>(x.bits, 0);
}

template <class T>
struct round_to;
template <DType kType>
struct round_to<Narrow<kType>> {
  FMHA_ON_FLOATS(ptx::unpack<kType>(ptx::pack<kType>(x, 0), 0), float x)
};

// The function's evaluator defines these two. Their operands are an offset in the table and, for the second,
// the score's derivative with respect to the value there.
template <class T, u64 kTable>
struct read {};
template <u64 kRead, u64 kTable>
struct add_gradient {};

}  // namespace fmha::op
