// A warp's matrix products: d += a * b, into float32. The names give rows x columns x depth, and the operands
// are spread over the lanes as the PTX manual says for each shape.
#pragma once

#include "core/base.h"

namespace fmha::ptx {

#define FMHA_FOUR_SUMS(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define FMHA_MMA_OF_4_AND_2(shape, type)                                         \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : FMHA_FOUR_SUMS(d)                                               \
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
      : FMHA_FOUR_SUMS(d)
      : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

#define FMHA_MMA_8X8X4(b_layout)                                         \
  asm volatile("mma.sync.aligned.m8n8k4.row." b_layout                   \
               ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "     \
               "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
               : FMHA_FOUR_SUMS(d), FMHA_FOUR_SUMS(d + 4)                \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

// Four separate products, one in each 8 lanes. A lane gives a column of b or, with the flag, half a row.
template <bool kRowsOfB>
FMHA_DEVICE void mma_8x8x4_f16(float* d, const u32* a, const u32* b) {
  if constexpr (kRowsOfB) {
    FMHA_MMA_8X8X4("row");
  } else {
    FMHA_MMA_8X8X4("col");
  }
}

}  // namespace fmha::ptx
