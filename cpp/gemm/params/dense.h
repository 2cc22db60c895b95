// Configs and parameters of the dense GEMM: `row_scales * (a @ b) * column_scales + beta * c`.
#pragma once

#include "base/schedule.h"
#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/warp_tiling.h"

namespace fmha {

// One operand's tile in a stage: M x K of a, or N x K of b.
struct DenseOperand {
  int mn, k;       // A K-major tile is one slab wide.
  bool mn_major;   // Otherwise K is the contiguous axis.
  int copy_bytes;  // The widest access that its rows' length allows.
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
  int vector_width;  // Of its stores: 1, 2 or 8. It divides N.
  FMHA_FIELDS(DenseEpilogueConfig, result_dtype, scales_rows, scales_columns, adds, addend_dtype,
              vector_width);
};

struct DenseConfig {
  // The warp layout is the warp family's, and the consumers are sm90's.
  static constexpr int kWarpsM = 4, kWarpsN = 2, kThreads = kWarpsM * kWarpsN * kWarpSize;
  static constexpr int kConsumers = 2;

  DType dtype;
  Atom atom;  // Of the warp family.
  DenseOperand a, b;
  int stages;
  DenseEpilogueConfig epilogue;
  int batch_runs;  // As in Sharing.
  FMHA_FIELDS(DenseConfig, dtype, atom, a, b, stages, epilogue, batch_runs);

  // Some atoms need an MN-major tile's rows paired; see tile/atoms.h.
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

// The scales and beta have the epilogue's type: int32 for an int32 result, else float32 or float64.
struct DenseJob {
  void* result;
  Broadcast row_scales, column_scales, beta, c;
  int m, n, k;
  Schedule schedule;  // Its `tiles` run along N, and its `heads` along M.
};

template <class Matrix>
struct DenseParams {
  Matrix a, b;
  DenseJob job;
};

}  // namespace fmha
