// From a dot product to a score, the same way in both passes.
#pragma once

#include "tile/registers.h"

namespace fmha {

// product * scale - base. In float32 the score is rounded first, as it is where a maximum is sought:
// gradients cancel well only if both passes give a key the very same weight. Next to 16 bits the difference
// is nothing.
template <DType kType>
FMHA_DEVICE float score_above(float base, float product, float scale) {
  return kType == DType::kFloat32 ? ptx::rounded_product(product, scale) - base : fmaf(product, scale, -base);
}

}  // namespace fmha
