// Stands in for cpp/ptx/mma.h.
#pragma once

#include "products.h"

namespace fmha::ptx {

template <DType kType>
FMHA_DEVICE void mma_16x8x16(float* d, const u32* a, const u32* b) {
  standin::product_16x8(d, a, b, 16, kType);
}

FMHA_DEVICE void mma_16x8x8_tf32(float* d, const u32* a, const u32* b) {
  standin::product_16x8(d, a, b, 8, DType::kFloat32);
}

FMHA_DEVICE void mma_16x8x8_f16(float* d, const u32* a, const u32* b) {
  standin::product_16x8(d, a, b, 8, DType::kFloat16);
}

template <bool kRowMajorB>
FMHA_DEVICE void mma_8x8x4_f16(float* d, const u32* a, const u32* b) {
  standin::product_8x8x4(d, a, b, kRowMajorB);
}

FMHA_DEVICE void mma_16x8x32_i8(int* d, const u32* a, const u32* b) { standin::product_of_bytes(d, a, b); }
FMHA_DEVICE void mma_16x8x8_f64(double* d, const double* a, const double* b) {
  standin::product_of_doubles(d, a, b);
}

}  // namespace fmha::ptx
