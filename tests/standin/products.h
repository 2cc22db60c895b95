// A warp's MMA instructions, with fragments laid out as in the PTX manual.
#pragma once

#include "base/base.h"

namespace standin {

// Float32 means TF32.
void product_16x8(float* d, const fmha::u32* a, const fmha::u32* b, int depth, fmha::DType type);
void product_8x8x4(float* d, const fmha::u32* a, const fmha::u32* b, bool rows_of_b);
void product_of_bytes(int* d, const fmha::u32* a, const fmha::u32* b);
void product_of_doubles(double* d, const double* a, const double* b);

}  // namespace standin
