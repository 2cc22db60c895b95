// How the dense product's kernels cut their work up, and what they are told. It is
// `row_scales * (a @ b) * column_scales + beta * c`.
#pragma once

#include "base/schedule.h"
#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/warp_tiling.h"

namespace fmha {

// One operand's share of a slot: some of a's rows or of b's columns, its "lines", by some depth.
struct DenseOperand {
  int mn, k;       // A depth that runs across is one slab wide.
  bool mn_major;   // As it is stored.
  int copy_bytes;  // The widest access that its rows allow.
  FMHA_FIELDS(DenseOperand, mn, k, mn_major, copy_bytes);

  FMHA_CONSTEXPR Box box(DType type) const {
    const int slab_columns = swizzle::kRowBytes / bytes_of(type);
    return {mn_major ? k : mn, slab_columns, bytes_of(type), true};
  }
  FMHA_CONSTEXPR int boxes(DType type) const { return mn_major ? swizzle::slabs(mn, bytes_of(type)) : 1; }
  FMHA_CONSTEXPR int bytes(DType type) const { return boxes(type) * box(type).bytes(); }
};

struct DenseEpilogueConfig {
  DType result_dtype;
  bool scales_rows, scales_columns, adds;
  DType addend_dtype;
  int vector_width;  // A row of the result is a multiple of this many values: 1, 2 or 8.
  FMHA_FIELDS(DenseEpilogueConfig, result_dtype, scales_rows, scales_columns, adds, addend_dtype,
              vector_width);
};

struct DenseConfig {
  // The warp family's, and the sm90 kernel's.
  static constexpr int kWarpsM = 4, kWarpsN = 2, kThreads = kWarpsM * kWarpsN * kWarpSize;
  static constexpr int kConsumers = 2;

  DType dtype;
  Atom atom;  // Of the warp family.
  DenseOperand a, b;
  int stages;
  DenseEpilogueConfig epilogue;
  int batch_runs;  // As in Sharing.
  FMHA_FIELDS(DenseConfig, dtype, atom, a, b, stages, epilogue, batch_runs);

  // Some atoms need the rows paired, as tile/atoms.h says.
  FMHA_CONSTEXPR Box box_of(DenseOperand operand) const {
    Box box = operand.box(dtype);
    box.pairs_rows =
        operand.mn_major && (atom == Atom::kTf32 || (atom == Atom::kAmpere && dtype == DType::kFloat64));
    return box;
  }
  FMHA_CONSTEXPR int stage_bytes() const { return a.bytes(dtype) + b.bytes(dtype); }
};

// An array that broadcasts to the result's shape.
struct Broadcast {
  const void* data;
  BatchMap batches;
  int rows, columns;

  template <int kRuns>
  FMHA_CONSTEXPR i64 row_offset(int batch, int row) const {
    return (i64(batches.at<kRuns>(batch)) * rows + least(row, rows - 1)) * columns;
  }
  FMHA_CONSTEXPR int column_offset(int column) const { return least(column, columns - 1); }
};

// The scales and beta have the type that the epilogue computes in: int32 for such a result, and else float32
// or float64.
struct DenseJob {
  void* result;
  Broadcast row_scales, column_scales, beta, c;
  int m, n, k;
  Schedule schedule;  // Its tiles go across, and its heads down.
};

template <class Matrix>
struct DenseParams {
  Matrix a, b;
  DenseJob job;
};

}  // namespace fmha
