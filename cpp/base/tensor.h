// Arrays in global memory, as kernels are told of them.
#pragma once

#include "base/batch_map.h"

namespace fmha {

// The driver's description of an array for TMA: a CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// What to tell TMA for one batch's rows of one head.
//
// TMA has one bound on the rows for all batches. In a "ragged" map that bound is kEnd, and each batch is
// placed to end there, so that rows past its length arrive as zeros. The head axis runs through the whole
// array, and finds that end. The batch axis takes kEnd rows off again, by wrapping round 2^64: moving the
// map's address back instead makes loads fault.
struct MapRows {
  static constexpr int kEnd = 1 << 30;

  int batch, shift, head_shift;  // The shifts are added to a row and to a head.

  template <bool kRagged>
  FMHA_CONSTEXPR static MapRows of(int batch, int rows, int heads, int length) {
    return kRagged ? MapRows{kEnd, kEnd - length, (batch * rows + length) * heads} : MapRows{batch, 0, 0};
  }
  FMHA_CONSTEXPR static i64 ragged_batch_stride(i64 row_bytes) { return (1ll << 34) - row_bytes; }
};

// A rectangle of an array, as one copy brings it to shared memory.
struct Box {
  int rows, columns, value_bytes;
  bool swizzled;            // As base/swizzle.h says; the box is then one slab wide.
  bool pairs_rows = false;  // Each 8 rows are held in the order 0, 4, 1, 5, 2, 6, 3, 7. TMA cannot do that.

  FMHA_CONSTEXPR int row_bytes() const { return columns * value_bytes; }
  FMHA_CONSTEXPR int bytes() const { return rows * row_bytes(); }
};

// Two descriptions of a dense [batch, row, column] array. TMA needs rows that are multiples of 16 bytes.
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
