// Arrays in global memory, as kernels are told of them.
#pragma once

#include "core/base.h"

namespace fmha {

// The driver's description of an array for TMA: a CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The outer axes of a dense [batch, row, head, ...] array.
struct Extents {
  int rows, heads;

  FMHA_CONSTEXPR i64 index(int batch, int row, int head) const {
    return (i64(batch) * rows + row) * heads + head;
  }
};

}  // namespace fmha
