// Matrices in registers: 16 rows for each warp, laid out as base/fragment.h says.
#pragma once

#include "base/fragment.h"
#include "base/vector.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace fmha {

template <int kColumns, class T = float>
struct Accumulator {
  static_assert(kColumns % 16 == 0);
  static constexpr int kSize = kColumns / 2;
  T x[kSize];

  FMHA_DEVICE T at(int half, int slot) const { return x[fragment::element(half, slot)]; }

  // Calls `f(value, half, slot)` for each of this lane's values.
  template <class F>
  FMHA_DEVICE void for_each(F f) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) f(x[i], fragment::half_of(i), fragment::slot_of(i));
  }

  FMHA_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int half, int) { value *= factors[half]; });
  }

  // Register i of the equivalent FragmentA, with each row times its factor.
  template <DType kType>
  FMHA_DEVICE u32 pair(int i, const float (&factors)[2]) const {
    return ptx::pack<kType>(x[2 * i] * factors[i % 2], x[2 * i + 1] * factors[i % 2]);
  }
};

// The A operand of an MMA in registers, of any type: four registers for each 32 bytes along K. Register i has
// four adjacent bytes of row `i % 2`, from byte `16 * (i / 2) + 4 * (lane % 4)` on. Only with 16-bit values
// is that the accumulator's layout.
template <DType kType, int kColumns>
struct RegisterOperand {
  static constexpr int kSize = kColumns * bytes_of(kType) / 8;
  u32 x[kSize];
};

// One that is made from an accumulator: 16-bit values, packed in pairs.
template <DType kType, int kColumns>
struct FragmentA : RegisterOperand<kType, kColumns> {
  using FragmentA::RegisterOperand::kSize, FragmentA::RegisterOperand::x;

  // Sets each value to `f(source's value, half)`.
  template <class F>
  FMHA_DEVICE void assign(const Accumulator<kColumns>& source, F f) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float low = f(source.x[2 * i], i % 2), high = f(source.x[2 * i + 1], i % 2);
      x[i] = ptx::pack<kType>(low, high);
    }
  }

  FMHA_DEVICE void assign(const Accumulator<kColumns>& source) {
    assign(source, [](float value, int) { return value; });
  }

  FMHA_DEVICE float get(int element) const { return ptx::unpack<kType>(x[element / 2], element % 2); }
  FMHA_DEVICE void clear(int element) { x[element / 2] &= element % 2 ? 0xffff : 0xffff0000; }
};

// Float32 values need no packing.
template <int kColumns>
struct FragmentA<DType::kFloat32, kColumns> {
  float x[kColumns / 2];

  template <class F>
  FMHA_DEVICE void assign(const Accumulator<kColumns>& source, F f) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) x[i] = f(source.x[i], fragment::half_of(i));
  }

  FMHA_DEVICE void assign(const Accumulator<kColumns>& source) {
    assign(source, [](float value, int) { return value; });
  }

  FMHA_DEVICE float get(int element) const { return x[element]; }
  FMHA_DEVICE void clear(int element) { x[element] = 0; }
};

// Reads kCount adjacent values, 16 bytes at most, with one access.
template <DType kType, int kCount>
FMHA_DEVICE void read_floats(float* to, const void* from) {
  if constexpr (kType == DType::kFloat32) {
    const auto run = *static_cast<const Vector<float, kCount>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = run.x[i];
  } else if constexpr (kCount == 1) {
    to[0] = ptx::unpack<kType>(*static_cast<const u16*>(from), 0);
  } else {
    const auto run = *static_cast<const Vector<u32, kCount / 2>*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = ptx::unpack<kType>(run.x[i / 2], i % 2);
  }
}

// Reductions over the quad of adjacent lanes that share a row. Each lane gets the result.
FMHA_DEVICE float quad_max(float x) {
  x = fmaxf(x, ptx::shuffle_xor(x, 1));
  return fmaxf(x, ptx::shuffle_xor(x, 2));
}
FMHA_DEVICE float quad_sum(float x) {
  x += ptx::shuffle_xor(x, 1);
  return x + ptx::shuffle_xor(x, 2);
}

template <class T>
FMHA_DEVICE T warp_sum(T x) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) x += ptx::shuffle_xor(x, bit);
  return x;
}
FMHA_DEVICE int warp_prefix_sum(int x) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = ptx::shuffle(x, greatest(ptx::lane() - step, 0));
    if (ptx::lane() >= step) x += earlier;
  }
  return x;
}

}  // namespace fmha
