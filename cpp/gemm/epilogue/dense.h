// The dense GEMM's epilogue: scales a warp's 16 rows of accumulators, adds c, rounds once, and stores.
#pragma once

#include "base/operand.h"
#include "gemm/params/dense.h"
#include "tile/store.h"

namespace fmha {

// Interleaved rows or columns are permuted within each 16; see tile/atoms_int8_float64.h.
template <DenseConfig kConfig, bool kRowsInterleaved = false, bool kColumnsInterleaved = false>
class DenseEpilogue {
  static constexpr DenseEpilogueConfig kEpilogue = kConfig.epilogue;
  static constexpr DType kResult = kEpilogue.result_dtype;
  static constexpr int kRuns = kConfig.batch_runs;
  using Result = Element<kResult>;

  // Integers are unsigned, so that overflow wraps.
  static FMHA_DEVICE auto as_number(auto x) {
    if constexpr (kResult == DType::kInt32) {
      return u32(x);
    } else if constexpr (kConfig.dtype == DType::kFloat64) {
      return double(x);
    } else {
      return float(x);
    }
  }

 public:
  template <int kColumns, class Accum>
  static FMHA_DEVICE void store(const DenseJob& job, int batch, int first_row, int first_column,
                                const Accumulator<kColumns, Accum>& acc) {
    using Number = decltype(as_number(0));
    const int lane = ptx::lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + (kRowsInterleaved ? lane / 4 * 2 + half : fragment::row(lane, half));
      const auto load = [&]<class T>(const Broadcast& array, T, int column_offset = 0) {
        return load_operand(static_cast<const T*>(array.data) + array.row_offset<kRuns>(batch, row) +
                            column_offset);
      };
      const Number row_scale = kEpilogue.scales_rows ? load(job.row_scales, Number()) : 1;
      const Number beta = kEpilogue.adds ? load(job.beta, Number()) : 0;
      const auto scaled = [&](int slot, int column) {
        Number x = as_number(acc.at(half, slot)) * row_scale;
        if constexpr (kEpilogue.scales_columns)
          x *= load(job.column_scales, Number(), job.column_scales.column_offset(column));
        if constexpr (kEpilogue.adds)
          x += beta * widened(load(job.c, Element<kEpilogue.addend_dtype>(), job.c.column_offset(column)));
        return x;
      };
      const auto column_of = [&](int pair) {
        return first_column + (kColumnsInterleaved ? pair / 2 * 16 + lane % 4 * 4 + pair % 2 * 2
                                                   : fragment::column(lane, 2 * pair));
      };
      const auto rounded_pair = [&](int pair) {
        const int slot = kColumnsInterleaved ? pair / 2 * 4 + pair % 2 : 2 * pair, column = column_of(pair);
        return rounded(scaled(slot, column), scaled(slot + 1 + kColumnsInterleaved, column + 1));
      };
      Result* to = static_cast<Result*>(job.result) + (i64(batch) * job.m + row) * job.n;
      write_row<kColumns>(to, row < job.m ? job.n : 0, first_column, column_of, rounded_pair);
    }
  }

 private:
  static FMHA_DEVICE auto widened(Element<kEpilogue.addend_dtype> x) {
    if constexpr (sizeof(x) == 2) {
      return as_number(ptx::unpack<kEpilogue.addend_dtype>(x, 0));
    } else {
      return as_number(x);
    }
  }

  static FMHA_DEVICE Vector<Result, 2> rounded(auto first, auto second) {
    if constexpr (sizeof(Result) == 2) {
      const u32 both = ptx::pack<kResult>(first, second);
      return {u16(both), u16(both >> 16)};
    } else {
      return {Result(first), Result(second)};
    }
  }

  template <int kColumns>
  static FMHA_DEVICE void write_row(Result* to, int columns, int first_column, auto column_of,
                                    auto rounded_pair) {
    if constexpr (sizeof(Result) == 2 && kEpilogue.vector_width == 8 && !kColumnsInterleaved) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 32) {
        Vector<u32, 4> run;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto pair = rounded_pair(first / 8 + i);
          run.x[i] = pair.x[0] | u32(pair.x[1]) << 16;
        }
        transpose_among_four_lanes(run.x);
        const int column = first_column + first + ptx::lane() % 4 * 8;
        if (column < columns) *reinterpret_cast<Vector<u32, 4>*>(to + column) = run;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        const int column = column_of(i);
        const Vector<Result, 2> pair = rounded_pair(i);
        if constexpr (kEpilogue.vector_width > 1) {
          if (column < columns) *reinterpret_cast<Vector<Result, 2>*>(to + column) = pair;
        } else {
          if (column < columns) to[column] = pair.x[0];
          if (column + 1 < columns) to[column + 1] = pair.x[1];
        }
      }
    }
  }
};

}  // namespace fmha
