// Stores a warp's 16 rows straight to global memory. Rows and columns past the array's end are dropped.
#pragma once

#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

// Transposes a 4 x 4 matrix, of which four adjacent lanes each hold a row.
FMHA_DEVICE void transpose_among_four_lanes(u32 (&x)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = ptx::lane() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = ptx::shuffle_xor(upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? received : x[i];
      x[i + bit] = upper ? x[i + bit] : received;
    }
  }
}

// Stores kColumns columns from `first_column` on, where `pair(i)` gives a lane's `i`th two adjacent values.
template <int kColumns, class Rows, class Pair>
FMHA_DEVICE void store_in_twos(Rows to, int first_column, Pair pair) {
  using Two = Vector<typename Rows::Value, 2>;
  constexpr int kDim = Rows::kDim;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const int row = fragment::row(ptx::lane(), i % 2),
              column = first_column + fragment::column(ptx::lane(), fragment::slot_of(2 * i));
    const Two values = pair(i);
    if (!to.has(row) || (kDim % kColumns != 0 && column >= kDim)) continue;
    if constexpr (kDim % 2 == 0) {
      *reinterpret_cast<Two*>(to.at(row) + column) = values;
    } else {
      to.at(row)[column] = values.x[0];
      if (column + 1 < kDim) to.at(row)[column + 1] = values.x[1];
    }
  }
}

// The same, where `pair(i)` gives register i of a FragmentA. If the rows are aligned for it, lanes shuffle
// pairs until each has 16 adjacent bytes, which needs no shared memory.
template <int kColumns, class Rows, class Pair>
FMHA_DEVICE void store_pairs(Rows to, int first_column, Pair pair) {
  constexpr int kDim = Rows::kDim;
  if constexpr (kDim % 8 != 0) {
    store_in_twos<kColumns>(to, first_column, [&](int i) {
      const u32 both = pair(i);
      return Vector<u16, 2>{u16(both), u16(both >> 16)};
    });
  } else {
    static_assert(kColumns % 32 == 0 || kColumns >= kDim,
                  "the last 32 columns would overwrite the next ones");
    constexpr bool kAllInside = kDim % kColumns == 0 && kColumns % 32 == 0;
    const int own_column = first_column + ptx::lane() % 4 * 8;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vector<u32, 4> run;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          run.x[i] = column + 8 * i < kColumns ? pair(column / 4 + 2 * i + half) : 0;
        transpose_among_four_lanes(run.x);
        const int row = fragment::row(ptx::lane(), half);
        if (to.has(row) && (kAllInside || own_column + column < kDim)) {
          *reinterpret_cast<Vector<u32, 4>*>(to.at(row) + own_column + column) = run;
        }
      }
    }
  }
}

// Stores each row times its factor, rounded to kType.
template <DType kType, class Rows, int kColumns>
FMHA_DEVICE void store(Rows to, int first_column, const Accumulator<kColumns>& from,
                       const float (&factors)[2]) {
  if constexpr (kType == DType::kFloat32) {
    store_in_twos<kColumns>(to, first_column, [&](int i) {
      return Vector<float, 2>{from.x[2 * i] * factors[i % 2], from.x[2 * i + 1] * factors[i % 2]};
    });
  } else {
    store_pairs<kColumns>(to, first_column, [&](int i) { return from.template pair<kType>(i, factors); });
  }
}

}  // namespace fmha
