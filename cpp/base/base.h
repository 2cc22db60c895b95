// Integer types and arithmetic for code that NVRTC compiles without any standard header.
#pragma once

#include "base/fields.h"

#ifdef __CUDACC__
#define FMHA_CONSTEXPR __host__ __device__ __forceinline__ constexpr
#define FMHA_DEVICE __device__ __forceinline__
#else
#define FMHA_CONSTEXPR constexpr
#endif

namespace fmha {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// The types after kFloat32 are for the dense GEMM, for 8-bit KV caches and for 8-bit MMAs.
enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt8, kInt32, kFloat8E4M3, kFloat8E5M2 };

FMHA_CONSTEXPR int bytes_of(DType type) {
  if (type == DType::kInt8 || type >= DType::kFloat8E4M3) return 1;
  return type < DType::kFloat32 ? 2 : type == DType::kFloat64 ? 8 : 4;
}

template <class Stored, class Accumulated = float>
struct ElementTypes {
  using Type = Stored;
  using Accum = Accumulated;  // What an MMA accumulates in.
};
template <DType kType>
struct ElementOf : ElementTypes<u16> {};
template <>
struct ElementOf<DType::kFloat32> : ElementTypes<float> {};
template <>
struct ElementOf<DType::kFloat64> : ElementTypes<double, double> {};
template <>
struct ElementOf<DType::kInt8> : ElementTypes<signed char, int> {};
enum class E4m3 : unsigned char {};
template <>
struct ElementOf<DType::kFloat8E4M3> : ElementTypes<E4m3> {};
enum class E5m2 : unsigned char {};
template <>
struct ElementOf<DType::kFloat8E5M2> : ElementTypes<E5m2> {};
template <>
struct ElementOf<DType::kInt32> : ElementTypes<int, int> {};
template <DType kType>
using Element = typename ElementOf<kType>::Type;
template <DType kType>
using AccumOf = typename ElementOf<kType>::Accum;

template <bool kFirst, class First, class Second>
struct ConditionalOf {
  using Type = First;
};
template <class First, class Second>
struct ConditionalOf<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Conditional = typename ConditionalOf<kFirst, First, Second>::Type;

constexpr int kWarpSize = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

constexpr float kLog2E = 1.44269504088896340736f;
constexpr float kLn2 = 0.69314718055994530942f;

// Up to this size, a base-2 score may be rounded in different ways: its weight changes by about 1e-4.
constexpr float kLargestPlainScore = 1024;

FMHA_CONSTEXPR int least(int a, int b) { return a < b ? a : b; }
FMHA_CONSTEXPR int greatest(int a, int b) { return a > b ? a : b; }
FMHA_CONSTEXPR int clamp(int x, int low, int high) { return least(greatest(x, low), high); }

// For x >= 0. Unsigned division by a constant needs no sign correction.
FMHA_CONSTEXPR int floor_div(int x, int by) { return int(u32(x) / u32(by)); }
FMHA_CONSTEXPR int ceil_div(int x, int by) { return floor_div(x + by - 1, by); }
FMHA_CONSTEXPR int round_up(int x, int to) { return ceil_div(x, to) * to; }

// The widest access that is aligned in every row of a dense array whose rows have this many bytes.
FMHA_CONSTEXPR int access_bytes(int row_bytes) { return least(row_bytes & -row_bytes, 16); }

// The integers from `begin` up to but excluding `end`; empty when end <= begin.
struct Span {
  int begin, end;

  FMHA_CONSTEXPR int size() const { return greatest(end - begin, 0); }
  FMHA_CONSTEXPR bool empty() const { return end <= begin; }
  FMHA_CONSTEXPR bool contains(int x) const { return begin <= x && x < end; }
};

}  // namespace fmha
