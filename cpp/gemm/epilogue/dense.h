// The dense GEMM's epilogue: scales a warp's 16 rows of accumulators, adds c, rounds once, and stores.
#pragma once

#include "base/operand.h"
#include "gemm/params/dense.h"
#include "tile/store.h"

namespace fmha {

// Interleaved rows or columns are permuted within each 16; see tile/atoms/int8_float64.h.
template <DenseConfig kConfig, bool kRowsInterleaved = false, bool kColumnsInterleaved = false>
class DenseEpilogue {
  static constexpr DenseEpilogueConfig kEpilogue = kConfig.epilogue;
  static constexpr DType kResult = kEpilogue.result_dtype;
  static constexpr int kRuns = kConfig.batch_runs;
  using Result = Element<kResult>;
  using Addend = Element<kEpilogue.addend_dtype>;

  // Integers are unsigned, so that overflow wraps.
  static FMHA_DEVICE auto as_number(auto x) {
    if constexpr (kResult == DType::kInt32) {
      return u32(x);
    } else if constexpr (kConfig.a.dtype == DType::kFloat64) {
      return double(x);
    } else {
      return float(x);
    }
  }

 public:
  using Pair = Conditional<sizeof(Result) == 2, u32, Vector<Result, 2>>;  // Of adjacent results.

  // What the values of one row of the result share.
  class Row {
    using Number = decltype(as_number(0));

   public:
    FMHA_DEVICE Row(const DenseJob& job, int batch, int row)
        : n_(job.n),
          scale_(kEpilogue.scales_rows ? load_operand(start<Number>(job.row_scales, batch, row)) : 1),
          beta_(kEpilogue.adds ? load_operand(start<Number>(job.beta, batch, 0)) : 0),
          column_scales_(start<Number>(job.column_scales, batch, 0)),
          c_(start<Addend>(job.c, batch, kEpilogue.one_addend_row ? 0 : row)) {}

    // The results at an even column and the next, from their sums.
    FMHA_DEVICE Pair finished(auto first, auto second, int column) const {
      return rounded(scaled(first, column, 0), scaled(second, column, 1));
    }

   private:
    template <class T>
    static FMHA_DEVICE const T* start(const Broadcast& array, int batch, int row) {
      return static_cast<const T*>(array.data) + array.row_offset<kRuns>(batch, row);
    }

    // Past the last column it reads any other. If N is even, a pair needs only one address.
    template <bool kBroadcasts>
    FMHA_DEVICE auto load(const auto* row, int column, int next) const {
      return load_operand(kBroadcasts                  ? row
                          : kEpilogue.vector_width > 1 ? row + least(column, n_ - 2) + next
                                                       : row + least(column + next, n_ - 1));
    }

    FMHA_DEVICE Number scaled(auto sum, int column, int next) const {
      Number x = as_number(sum) * scale_;
      if constexpr (kEpilogue.scales_columns)
        x *= load<kEpilogue.one_column_scale>(column_scales_, column, next);
      if constexpr (kEpilogue.adds) x += beta_ * widened(load<kEpilogue.one_addend_column>(c_, column, next));
      return x;
    }

    int n_;
    Number scale_, beta_;
    const Number* column_scales_;
    const Addend* c_;
  };

  // Where in the warp's tile this lane has its two rows, and each pair of adjacent columns.
  static FMHA_DEVICE int row_of(int half) {
    return kRowsInterleaved ? ptx::lane() / 4 * 2 + half : fragment::row(ptx::lane(), half);
  }
  static FMHA_DEVICE int column_of(int pair) {
    return kColumnsInterleaved ? pair / 2 * 16 + ptx::lane() % 4 * 4 + pair % 2 * 2
                               : fragment::column(ptx::lane(), 2 * pair);
  }

  static FMHA_DEVICE auto finished_pair(const Row& row, int first_column, const auto& acc, int half,
                                        int pair) {
    const int slot = kColumnsInterleaved ? pair / 2 * 4 + pair % 2 : 2 * pair;
    return row.finished(acc.at(half, slot), acc.at(half, slot + 1 + kColumnsInterleaved),
                        first_column + column_of(pair));
  }

  template <int kColumns, class Accum>
  static FMHA_DEVICE void store(const DenseJob& job, int batch, int first_row, int first_column,
                                const Accumulator<kColumns, Accum>& acc) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_row + row_of(half);
      const Row row(job, batch, index);
      write_row<kColumns>(start_of(job, batch, index), index < job.m ? job.n : 0, first_column,
                          [&](int pair) { return finished_pair(row, first_column, acc, half, pair); });
    }
  }

  // For the transpose of 16 columns of the result. As the accumulator's rows are interleaved, a lane still
  // has pairs of adjacent columns.
  template <int kRows, class Accum>
  static FMHA_DEVICE void store_transposed(const DenseJob& job, int batch, int first_row, int first_column,
                                           const Accumulator<kRows, Accum>& acc) {
    static_assert(kRowsInterleaved && !kColumnsInterleaved && kEpilogue.vector_width > 1);
    constexpr int kSlots = 16;  // At a time, since no load of a scale can start ahead of an earlier store.
    const int column = first_column + row_of(0);
    const auto row_at = [&](int slot) { return first_row + fragment::column(ptx::lane(), slot); };
#pragma unroll
    for (int first = 0; first < kRows / 4; first += kSlots) {
      Pair pairs[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i)
        pairs[i] =
            Row(job, batch, row_at(first + i)).finished(acc.at(0, first + i), acc.at(1, first + i), column);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        if (const int row = row_at(first + i); row < job.m && column < job.n)
          *reinterpret_cast<Pair*>(start_of(job, batch, row) + column) = pairs[i];
      }
    }
  }

 private:
  static FMHA_DEVICE Result* start_of(const DenseJob& job, int batch, int row) {
    return static_cast<Result*>(job.result) + (i64(batch) * job.m + row) * job.n;
  }

  static FMHA_DEVICE auto widened(Addend x) {
    if constexpr (sizeof(x) == 2) {
      return as_number(ptx::unpack<kEpilogue.addend_dtype>(x, 0));
    } else {
      return as_number(x);
    }
  }

  static FMHA_DEVICE Pair rounded(auto first, auto second) {
    if constexpr (sizeof(Result) == 2) {
      return ptx::pack<kResult>(first, second);
    } else {
      return {Result(first), Result(second)};
    }
  }

  template <int kColumns>
  static FMHA_DEVICE void write_row(Result* to, int columns, int first_column, auto rounded_pair) {
    if constexpr (sizeof(Result) == 2 && kEpilogue.vector_width == 8 && !kColumnsInterleaved) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 32) {
        Vector<u32, 4> run;
#pragma unroll
        for (int i = 0; i < 4; ++i) run.x[i] = rounded_pair(first / 8 + i);
        transpose_among_four_lanes(run.x);
        const int column = first_column + first + ptx::lane() % 4 * 8;
        if (column < columns) *reinterpret_cast<Vector<u32, 4>*>(to + column) = run;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        const int column = first_column + column_of(i);
        const Pair pair = rounded_pair(i);
        if constexpr (kEpilogue.vector_width > 1) {
          if (column < columns) *reinterpret_cast<Pair*>(to + column) = pair;
        } else {
          const auto both = __builtin_bit_cast(Vector<Result, 2>, pair);
          if (column < columns) to[column] = both.x[0];
          if (column + 1 < columns) to[column + 1] = both.x[1];
        }
      }
    }
  }
};

}  // namespace fmha
