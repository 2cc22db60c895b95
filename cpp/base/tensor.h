// Descriptions of arrays in global memory.
#pragma once

#include "base/batch_map.h"

namespace fmha {

// A TMA descriptor: the driver's CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The outer axes of a [batch, row, head, column] array. Strides count vectors of all the columns, so arrays
// that differ only in those share them.
struct Extents {
  int rows, row_stride, head_stride;
  i64 batch_stride;

  // With `heads_first`, it is stored as [batch, head, row, column].
  FMHA_CONSTEXPR static Extents dense(int rows, int heads, bool heads_first = false) {
    return {rows, heads_first ? 1 : heads, heads_first ? rows : 1, i64(rows) * heads};
  }
  FMHA_CONSTEXPR i64 index(int batch, int row, int head) const {
    return batch * batch_stride + i64(row) * row_stride + i64(head) * head_stride;
  }
};

// The TMA coordinates of one batch's rows.
//
// A tensor map has one row bound for all batches. For variable lengths (a "ragged" map) that bound is kEnd,
// and each batch's rows are shifted to end there, so rows past its length load as zeros. The head axis spans
// all the array's vectors, and selects where a head's rows end. The batch axis subtracts the kEnd rows again,
// by wrapping round 2^64: moving the map's base address back instead makes loads fault.
struct MapRows {
  static constexpr int kEnd = 1 << 30;

  int batch, shift;  // The shift is added to a row.
  int first_head, head_step;

  template <bool kRagged>
  FMHA_CONSTEXPR static MapRows of(int batch, const Extents& extents, int length) {
    if constexpr (!kRagged) return {batch, 0, 0, 1};
    return {kEnd, kEnd - length, int(extents.index(batch, length, 0)), extents.head_stride};
  }
  FMHA_CONSTEXPR int head(int index) const { return first_head + index * head_step; }
  FMHA_CONSTEXPR static i64 ragged_batch_stride(i64 row_bytes) { return (1ll << 34) - row_bytes; }
};

// A rectangle of an array that one copy brings to shared memory.
struct Box {
  int rows, columns, value_bytes;
  bool swizzled;                // As base/swizzle.h says; the box is then one slab wide, or half of one.
  bool pairs_rows = false;      // Each 8 rows are stored in the order 0, 4, 1, 5, 2, 6, 3, 7. Not with TMA.
  bool fetches_lines = true;    // TMA brings whole lines to L2. That is slower if other blocks read the rest.
  int heads = 1;                // With TMA, each row is there for so many adjacent heads.
  bool rounds_to_tf32 = false;  // TMA rounds float32 values to the nearest, which wgmma would truncate.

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

}  // namespace fmha
