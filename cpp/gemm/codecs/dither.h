// A level or a scale that always rounded to 16 bits the same way would bias a sum in proportion to its
// length. So each of a few adjacent terms first moves it by a different fraction of an ulp, and the rounding
// is unbiased on average. What 16 bits hold exactly stays as it is.
#pragma once

#include "gemm/codecs/formats.h"

namespace fmha {

constexpr int kDitheredTerms = 8;  // The adjacent values of K that a quad holds.
// Multiply by this first. A power of two then gets the smaller ulp, of the values below it.
constexpr float kJustUnder = 1 - 0x1p-20f;

template <DType kType>
FMHA_DEVICE float dithered(float x, float term) {
  constexpr float kStep = 1.f / (kDitheredTerms << kFractionBits<kType>);
  return fmaf(ptx::from_bits(ptx::to_bits(x) & kExponentMask), (term - (kDitheredTerms - 1) / 2.f) * kStep,
              x);
}

}  // namespace fmha
