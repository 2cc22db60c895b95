#include "products.h"

#include <bit>
#include <cmath>
#include <cstdint>

#include "fibers.h"
#include "numbers.h"

namespace standin {

using fmha::DType, fmha::u32;

namespace {

// Value `i` of an operand's registers. TF32 ignores the low bits.
float value(const u32* registers, int i, DType type) {
  if (type == DType::kFloat32) return std::bit_cast<float>(registers[i] & ~0x1fff);
  return widen(registers[i / 2] >> i % 2 * 16, type);
}

float add_dot(float sum, const float* a, const float* b, int depth) {
  double exact = sum;
  for (int k = 0; k < depth; ++k) exact += double(a[k]) * b[k];
  return exact;
}

// 16 x 8 words by 8 x 8.
template <class Sum, class Word, class Add>
void product_of_words(Sum* d, const Word* a, const Word* b, Add add) {
  struct Operands {
    Word a[16][8], b_columns[8][8];
  };
  static_assert(sizeof(Operands) <= kMailboxBytes);
  Operands& all = *static_cast<Operands*>(mailbox());
  const int group = place.thread % 32 / 4, member = place.thread % 4;
  for (int i = 0; i < 4; ++i) all.a[group + i % 2 * 8][member + i / 2 * 4] = a[i];
  for (int i = 0; i < 2; ++i) all.b_columns[group][member + i * 4] = b[i];
  meet_warp("mma.m16n8");
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k)
      d[i] = add(d[i], all.a[group + i / 2 * 8][k], all.b_columns[member * 2 + i % 2][k]);
  }
}

}  // namespace

void product_of_bytes(int* d, const u32* a, const u32* b) {
  product_of_words(d, a, b, [](u32 sum, u32 x, u32 y) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(x >> shift) * int8_t(y >> shift);
    return sum;
  });
}

void product_of_doubles(double* d, const double* a, const double* b) {
  product_of_words(d, a, b, [](double sum, double x, double y) { return std::fma(x, y, sum); });
}

void product_16x8(float* d, const u32* a, const u32* b, int depth, DType type) {
  struct Operands {
    float a[16][16], b_columns[8][16];
  };
  static_assert(sizeof(Operands) <= kMailboxBytes);
  Operands& all = *static_cast<Operands*>(mailbox());
  const int group = place.thread % 32 / 4, member = place.thread % 4;
  const int per_register = type == DType::kFloat32 ? 1 : 2;
  const auto k_of = [&](int run, int i) { return (run * 4 + member) * per_register + i % per_register; };
  for (int i = 0; i < depth / 2; ++i) {
    const int held_in = i / per_register;
    all.a[group + held_in % 2 * 8][k_of(held_in / 2, i)] = value(a, i, type);
  }
  for (int i = 0; i < depth / 4; ++i) all.b_columns[group][k_of(i / per_register, i)] = value(b, i, type);
  meet_warp("mma.m16n8");
  for (int i = 0; i < 4; ++i)
    d[i] = add_dot(d[i], all.a[group + i / 2 * 8], all.b_columns[member * 2 + i % 2], depth);
}

void product_8x8x4(float* d, const u32* a, const u32* b, bool rows_of_b) {
  struct Operands {
    float a[8][4], b_columns[8][4];
  };
  const int lane = place.thread % 32, upper = lane / 16 * 4;
  Operands& own = static_cast<Operands*>(mailbox())[lane / 4 % 4];
  for (int i = 0; i < 4; ++i) {
    own.a[upper + lane % 4][i] = value(a, i, DType::kFloat16);
    (rows_of_b ? own.b_columns[upper + i][lane % 4] : own.b_columns[upper + lane % 4][i]) =
        value(b, i, DType::kFloat16);
  }
  meet_warp("mma.m8n8k4");
  for (int i = 0; i < 8; ++i) {
    d[i] =
        add_dot(d[i], own.a[upper + (lane & 1) + (i & 2)], own.b_columns[(i & 4) + (lane & 2) + (i & 1)], 4);
  }
}

}  // namespace standin
