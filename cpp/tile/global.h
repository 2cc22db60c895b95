// Views of rows in global memory. Each has `from`, `has` and `at`. Within an aligned run of `kRun` rows, the
// rows are `stride()` apart.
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
        stride_(i64(extents.row_stride) * kDim),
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

// A warp prefetches `count` values, from `first` on, of a row of `size`.
template <class T>
FMHA_DEVICE void prefetch_run(const T* row, int size, int first, int count) {
  const int own = ptx::lane() * 8;
  if (own < count) ptx::prefetch(row + least(first + own, size - 1));
}

// One batch's rows of one head in a paged KV cache. Rows outside `wanted` count as absent.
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

  // A warp prefetches the page numbers of so many rows, which may start before the first.
  FMHA_DEVICE void prefetch_pages(int rows) const {
    prefetch_run(table.pages, table.entries, floor_div(greatest(first, 0), kPageSize),
                 ceil_div(rows, kPageSize));
  }
};

}  // namespace fmha
