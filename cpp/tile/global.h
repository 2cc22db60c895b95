// Views of rows in global memory. Each has `from` and, unless it is paged, `has` and `at`.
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
  static constexpr int kDim = kRowDim;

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
  static constexpr int kDim = kRowDim;

  GlobalRows<T, kDim> pool;
  PageTable table;
  Span wanted;
  int first;

  FMHA_DEVICE PagedRows from(int row) const { return {pool, table, wanted, first + row}; }

  FMHA_DEVICE bool has_all(int rows) const { return wanted.begin <= first && first + rows <= wanted.end; }
  FMHA_DEVICE int pool_row(int row) const { return table.row_in_pool(first + row, kPageSize); }
  FMHA_DEVICE int look_up(int row) const { return wanted.contains(first + row) ? pool_row(row) : -1; }
  // The host keeps a row's bytes within 32 bits, so this is one instruction.
  FMHA_DEVICE T* in_pool(int row, int column) const {
    const char* first_row = reinterpret_cast<const char*>(pool.at(0) + column);
    return reinterpret_cast<T*>(first_row + u64(u32(row)) * u32(pool.stride() * sizeof(T)));
  }

  // A warp prefetches the page numbers of so many rows, which may start before the first.
  FMHA_DEVICE void prefetch_pages(int rows) const {
    prefetch_run(table.pages, table.entries, floor_div(greatest(first, 0), kPageSize),
                 ceil_div(rows, kPageSize));
  }
};

// Takes a thread through its rows of a copy, which are kStep apart. Its warp copies kWarpRows at a time.
template <class Rows, int kStep, int kWarpRows>
struct RowCursor {
  Rows rows;
  int own_row, column;
  typename Rows::Value* source = nullptr;
  int looked_up = 0;

  // A whole warp calls it with 0, kStep, and so on. It sets `source`, and says whether the row exists.
  FMHA_DEVICE bool move_to(int row) {
    if constexpr (requires { rows.look_up(0); }) {
      // Each lane looks up another of the warp's next 32 rows, so small pages cost no more than large ones.
      const int holder = row / kStep * kWarpRows % kWarpSize, in_warp = own_row & (kWarpRows - 1);
      if (holder == 0)
        looked_up =
            rows.look_up(row + own_row - in_warp + ptx::lane() / kWarpRows * kStep + ptx::lane() % kWarpRows);
      const int pool_row = ptx::shuffle(looked_up, holder + in_warp);
      source = rows.in_pool(pool_row, column);
      return pool_row >= 0;
    } else {
      if constexpr (requires { rows.stride(); }) {
        source = row == 0 ? rows.at(own_row) + column : source + kStep * rows.stride();
      } else {
        source = rows.at(row + own_row) + column;
      }
      return rows.from(row).has(own_row);
    }
  }
};

}  // namespace fmha
