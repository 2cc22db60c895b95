// Writing a warp's registers straight to global memory.
#pragma once

#include "core/tensor.h"
#include "ptx/memory.h"
#include "tile/registers.h"

namespace fmha {

// Where a warp's 16 rows go in a [batch, row, head, kDim] array. Rows and columns past its end are dropped.
template <class T, int kDim>
struct GlobalRows {
  T* first;
  i64 stride;
  int count;

  FMHA_DEVICE GlobalRows(T* array, Extents extents, int batch, int row, int head)
      : first(array + extents.index(batch, row, head) * kDim),
        stride(i64(extents.heads) * kDim),
        count(extents.rows - row) {}

  FMHA_DEVICE bool has(int half) const { return fragment::row(ptx::lane(), half) < count; }
  FMHA_DEVICE T* row(int half) const { return first + fragment::row(ptx::lane(), half) * stride; }
};

// Transposes a 4 x 4 matrix, of which four adjacent lanes each hold a row.
FMHA_DEVICE void transpose_among_four_lanes(u32 (&x)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = ptx::lane() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = ptx::exchange(upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? received : x[i];
      x[i + bit] = upper ? x[i + bit] : received;
    }
  }
}

// Stores kColumns columns from `first_column` on, where `pair(i)` gives register i of their Packed form.
// Lanes trade pairs until each has 16 adjacent bytes, which needs no shared memory.
template <int kColumns, int kDim, class Pair>
FMHA_DEVICE void store_pairs(GlobalRows<u16, kDim> to, int first_column, Pair pair) {
  constexpr bool kAllInside = kDim % kColumns == 0 && kColumns % 32 == 0;
  const int own_column = first_column + ptx::lane() % 4 * 8;
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::Vector<u32, 4> run;
#pragma unroll
      for (int i = 0; i < 4; ++i) run.x[i] = column + 8 * i < kColumns ? pair(column / 4 + 2 * i + half) : 0;
      transpose_among_four_lanes(run.x);
      if (to.has(half) && (kAllInside || own_column + column < kDim)) {
        *reinterpret_cast<ptx::Vector<u32, 4>*>(to.row(half) + own_column + column) = run;
      }
    }
  }
}

// Stores each row times its factor, rounded to kType.
template <DType kType, int kDim, int kColumns>
FMHA_DEVICE void store(GlobalRows<u16, kDim> to, const Accumulator<kColumns>& from,
                       const float (&factors)[2]) {
  store_pairs<kColumns>(to, 0, [&](int i) { return from.template pair<kType>(i, factors); });
}

template <int kDim, int kColumns>
FMHA_DEVICE void store(GlobalRows<float, kDim> to, const Accumulator<kColumns>& from, float factor) {
#pragma unroll
  for (int i = 0; i < kDim / 2; i += 2) {
    const int half = fragment::half_of(i), column = fragment::column(ptx::lane(), fragment::slot_of(i));
    const ptx::Vector<float, 2> pair{from.x[i] * factor, from.x[i + 1] * factor};
    if (to.has(half)) *reinterpret_cast<ptx::Vector<float, 2>*>(to.row(half) + column) = pair;
  }
}

}  // namespace fmha
