// Descriptions of arrays in global memory.
#pragma once

#include "base/batch_map.h"

namespace fmha {

// A TMA descriptor: the driver's CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The TMA coordinates of one batch's rows.
//
// A tensor map has one row bound for all batches. For variable lengths (a "ragged" map) that bound is kEnd,
// and each batch's rows are shifted to end there, so rows past its length load as zeros. The head axis spans
// the whole array, and selects where the batch ends. The batch axis subtracts the kEnd rows again, by
// wrapping round 2^64: moving the map's base address back instead makes loads fault.
struct MapRows {
  static constexpr int kEnd = 1 << 30;

  int batch, shift, head_shift;  // The shifts are added to a row and to a head.

  template <bool kRagged>
  FMHA_CONSTEXPR static MapRows of(int batch, int rows, int heads, int length) {
    return kRagged ? MapRows{kEnd, kEnd - length, (batch * rows + length) * heads} : MapRows{batch, 0, 0};
  }
  FMHA_CONSTEXPR static i64 ragged_batch_stride(i64 row_bytes) { return (1ll << 34) - row_bytes; }
};

// A rectangle of an array that one copy brings to shared memory.
struct Box {
  int rows, columns, value_bytes;
  bool swizzled;            // As base/swizzle.h says; the box is then one slab wide.
  bool pairs_rows = false;  // Each 8 rows are stored in the order 0, 4, 1, 5, 2, 6, 3, 7. Not with TMA.

  FMHA_CONSTEXPR int row_bytes() const { return columns * value_bytes; }
  FMHA_CONSTEXPR int bytes() const { return rows * row_bytes(); }
};

// A dense [batch, row, column] array, for TMA (whose rows must be multiples of 16 bytes) and for cp.async.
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
