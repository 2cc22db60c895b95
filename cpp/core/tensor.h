// Arrays in global memory, as kernels are told of them.
#pragma once

#include "core/batch_map.h"

namespace fmha {

// The driver's description of an array for TMA: a CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// TMA has one bound on the rows for all batches. A "ragged" map has a batch axis that steps by one row and
// starts a whole batch early, so that each batch can be placed to end at that bound: rows past its length
// arrive as zeros.
struct MapRows {
  int batch, shift;  // What to tell TMA for the batch, and to add to a row.

  template <bool kRagged>
  FMHA_CONSTEXPR static MapRows of(int batch, int rows, int length) {
    return kRagged ? MapRows{batch * rows + length, rows - length} : MapRows{batch, 0};
  }
};

// A rectangle of an array, as one copy brings it to shared memory.
struct Box {
  int rows, columns, value_bytes;
  bool swizzled;  // As core/swizzle.h says; the box is then one slab wide.

  FMHA_CONSTEXPR int row_bytes() const { return columns * value_bytes; }
  FMHA_CONSTEXPR int bytes() const { return rows * row_bytes(); }
};

// Two descriptions of a dense [batch, row, column] array whose rows are multiples of 16 bytes.
struct MappedMatrix {
  TensorMap map;
  BatchMap batches;
};
struct GlobalMatrix {
  const char* data;
  int rows, columns;
  BatchMap batches;
};

// The outer axes of a dense [batch, row, head, ...] array.
struct Extents {
  int rows, heads;

  FMHA_CONSTEXPR i64 index(int batch, int row, int head) const {
    return (i64(batch) * rows + row) * heads + head;
  }
};

}  // namespace fmha
