// Rows of one head in global memory.
#pragma once

#include "core/fragment.h"
#include "core/tensor.h"
#include "ptx/memory.h"
#include "ptx/thread.h"

namespace fmha {

// The rows from `row` on, in a [batch, row, head, kDim] array.
template <class T, int kDim>
struct GlobalRows {
  T* first;
  i64 stride;
  int count;  // Up to the array's end.

  template <class Void>
  FMHA_DEVICE GlobalRows(Void* array, Extents extents, int batch, int row, int head)
      : first(static_cast<T*>(array) + extents.index(batch, row, head) * kDim),
        stride(i64(extents.heads) * kDim),
        count(extents.rows - row) {}

  FMHA_DEVICE GlobalRows from(int row) const {
    GlobalRows later = *this;
    later.first += row * stride, later.count -= row;
    return later;
  }

  // Without the last `rows` rows.
  FMHA_DEVICE GlobalRows shortened(int rows) const {
    GlobalRows fewer = *this;
    fewer.count -= rows;
    return fewer;
  }

  // This lane's two of the first 16.
  FMHA_DEVICE bool has(int half) const { return fragment::row(ptx::lane(), half) < count; }
  FMHA_DEVICE T* row(int half) const { return first + fragment::row(ptx::lane(), half) * stride; }
};

}  // namespace fmha
