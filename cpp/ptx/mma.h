// mma.sync: d += a * b. The names give M x N x K, and the fragments are laid out as in the PTX manual.
#pragma once

#include "base/base.h"
#include "ptx/target.h"

namespace fmha::ptx {

#define FMHA_ACC4(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define FMHA_MMA_OF_4_AND_2(shape, type)                                         \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : FMHA_ACC4(d)                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <DType kType>
FMHA_DEVICE void mma_16x8x16(float* d, const u32* a, const u32* b) {
  if constexpr (kType == DType::kFloat16) {
    FMHA_MMA_OF_4_AND_2("m16n8k16", "f16");
  } else {
    FMHA_MMA_OF_4_AND_2("m16n8k16", "bf16");
  }
}

FMHA_DEVICE void mma_16x8x8_tf32(float* d, const u32* a, const u32* b) {
  FMHA_MMA_OF_4_AND_2("m16n8k8", "tf32");
}

FMHA_DEVICE void mma_16x8x8_f16(float* d, const u32* a, const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : FMHA_ACC4(d)
      : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

#define FMHA_MMA_8X8X4(b_layout)                                         \
  asm volatile("mma.sync.aligned.m8n8k4.row." b_layout                   \
               ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "     \
               "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
               : FMHA_ACC4(d), FMHA_ACC4(d + 4)                          \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

// Four independent MMAs, one in each 8 lanes. A lane gives a column of b or, if it is row-major, half a row.
template <bool kRowMajorB>
FMHA_DEVICE void mma_8x8x4_f16(float* d, const u32* a, const u32* b) {
  if constexpr (kRowMajorB) {
    FMHA_MMA_8X8X4("row");
  } else {
    FMHA_MMA_8X8X4("col");
  }
}

// In the next two, `a` and `b` are laid out as for TF32, with four int8 in place of one value. Older GPUs
// need an instruction for each 8 rows and each half of K.
FMHA_DEVICE void mma_16x8x32_i8(int* d, const u32* a, const u32* b) {
  if constexpr (kInstructionSet >= 80) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
                   : "r"(a[i]), "r"(b[i / 2]));
    }
  }
}

FMHA_DEVICE void mma_16x8x8_f64(double* d, const double* a, const double* b) {
  if constexpr (kInstructionSet >= 90) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
                   : "d"(a[i]), "d"(b[i / 2]));
    }
  }
}

}  // namespace fmha::ptx
