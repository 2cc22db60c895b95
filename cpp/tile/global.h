// Rows in global memory. Each kind has `from`, `has` and `at`, and says in `kRun` how many aligned rows lie
// `stride()` apart.
#pragma once

#include "base/pages.h"
#include "base/tensor.h"
#include "ptx/memory.h"
#include "ptx/thread.h"

namespace fmha {

// The rows of one head from `row` on, in a [batch, row, head, kRowDim] array.
template <class T, int kRowDim>
class GlobalRows {
 public:
  using Value = T;
  static constexpr int kDim = kRowDim, kRun = 1 << 30;

  template <class Void>
  FMHA_DEVICE GlobalRows(Void* array, Extents extents, int batch, int row, int head)
      : first_(static_cast<T*>(array) + extents.index(batch, row, head) * kDim),
        stride_(i64(extents.heads) * kDim),
        count_(extents.rows - row) {}

  FMHA_DEVICE GlobalRows from(int row) const {
    GlobalRows later = *this;
    later.first_ += row * stride_, later.count_ -= row;
    return later;
  }

  // Without the last `rows` rows.
  FMHA_DEVICE GlobalRows shortened(int rows) const {
    GlobalRows fewer = *this;
    fewer.count_ -= rows;
    return fewer;
  }

  FMHA_DEVICE bool has(int row) const { return row < count_; }
  FMHA_DEVICE T* at(int row) const { return first_ + row * stride_; }
  FMHA_DEVICE i64 stride() const { return stride_; }

 private:
  T* first_;
  i64 stride_;
  int count_;  // Up to the array's end.
};

// The rows of kHeads adjacent heads, in the order that they have in memory.
template <class T, int kRowDim, int kHeads>
struct PackedRows {
  using Value = T;
  static constexpr int kDim = kRowDim, kRun = 1;

  GlobalRows<T, kDim> first_head;
  int first;

  FMHA_DEVICE PackedRows from(int row) const { return {first_head, first + row}; }
  FMHA_DEVICE bool has(int row) const { return first_head.has(floor_div(first + row, kHeads)); }
  FMHA_DEVICE T* at(int row) const {
    return first_head.at(floor_div(first + row, kHeads)) + u32(first + row) % kHeads * kDim;
  }
  FMHA_DEVICE i64 stride() const { return 0; }
};

template <int kHeads, class T, int kDim>
FMHA_DEVICE auto with_next_heads(GlobalRows<T, kDim> first_head) {
  if constexpr (kHeads == 1) {
    return first_head;
  } else {
    return PackedRows<T, kDim, kHeads>{first_head, 0};
  }
}

// One batch's rows of one head, scattered in pages over a pool. It has only the `wanted` ones.
template <class T, int kRowDim, int kPageSize>
struct PagedRows {
  using Value = T;
  static constexpr int kDim = kRowDim, kRun = kPageSize & -kPageSize;

  GlobalRows<T, kDim> pool;
  PageTable table;
  Span wanted;
  int first;

  FMHA_DEVICE PagedRows from(int row) const { return {pool, table, wanted, first + row}; }
  FMHA_DEVICE bool has(int row) const { return wanted.contains(first + row); }
  FMHA_DEVICE T* at(int row) const { return pool.at(table.row_in_pool(first + row, kPageSize)); }
  FMHA_DEVICE i64 stride() const { return pool.stride(); }
};

}  // namespace fmha
