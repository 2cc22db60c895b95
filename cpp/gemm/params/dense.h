// Configs and parameters of the dense GEMM: `row_scales * (a @ b) * column_scales + beta * c`.
#pragma once

#include "base/schedule.h"
#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/warp_tiling.h"

namespace fmha {

// One operand's tile in a stage: M x K of a, or N x K of b.
struct DenseOperand {
  DType dtype;     // Those of a and b differ only in FP8.
  int mn, k;       // A K-major tile is one slab wide.
  bool mn_major;   // Otherwise K is the contiguous axis.
  int copy_bytes;  // The widest access that its rows' length allows.
  FMHA_FIELDS(DenseOperand, dtype, mn, k, mn_major, copy_bytes);

  FMHA_CONSTEXPR Box box() const {
    return {mn_major ? k : mn, swizzle::slab_columns(bytes_of(dtype)), bytes_of(dtype), true};
  }
  FMHA_CONSTEXPR int boxes() const { return mn_major ? swizzle::slabs(mn, bytes_of(dtype)) : 1; }
  FMHA_CONSTEXPR int bytes() const { return boxes() * box().bytes(); }

  FMHA_CONSTEXPR bool is_float8() const { return dtype >= DType::kFloat8E4M3; }
  // Whether wgmma can read the tile from shared memory as it is.
  FMHA_CONSTEXPR bool suits_wgmma() const { return !mn_major || bytes_of(dtype) == 2; }
};

struct DenseEpilogueConfig {
  DType result_dtype;
  bool scales_rows, scales_columns, adds;
  DType addend_dtype;
  bool one_column_scale, one_addend_row, one_addend_column;  // That array broadcasts along that axis.
  int vector_width;                                          // Of its stores: 1, 2 or 8. It divides N.
  FMHA_FIELDS(DenseEpilogueConfig, result_dtype, scales_rows, scales_columns, adds, addend_dtype,
              one_column_scale, one_addend_row, one_addend_column, vector_width);
};

struct DenseConfig {
  // The warp layout is the warp family's, and the consumers are sm90's.
  static constexpr int kWarpsM = 4, kWarpsN = 2, kThreads = kWarpsM * kWarpsN * kWarpSize;
  static constexpr int kConsumers = 2;
  static constexpr int kStagingBytes = 4096;  // For each of the consumers' warps.

  Atom atom;  // Of the warp family.
  DenseOperand a, b;
  int stages;
  DenseEpilogueConfig epilogue;
  int batch_runs;              // As in Sharing.
  bool stages_result = false;  // In the sm90 family, TMA stores the result from shared memory.
  FMHA_FIELDS(DenseConfig, atom, a, b, stages, epilogue, batch_runs, stages_result);

  // Some atoms need an MN-major tile's rows paired; see tile/atoms/float.h.
  FMHA_CONSTEXPR Box box_of(DenseOperand operand) const {
    Box box = operand.box();
    box.pairs_rows =
        operand.mn_major && (atom == Atom::kTf32 || (atom == Atom::kAmpere && a.dtype == DType::kFloat64));
    return box;
  }
  FMHA_CONSTEXPR int stage_bytes() const { return a.bytes() + b.bytes(); }

  // These are for the sm90 family. Only wgmma's A operand can come from registers, so b may have to be it.
  FMHA_CONSTEXPR bool swaps_operands() const { return a.suits_wgmma() && !b.suits_wgmma(); }
  FMHA_CONSTEXPR int staging_bytes() const {
    return stages_result ? kConsumers * kWarpgroupWarps * kStagingBytes : 0;
  }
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

struct Sm90DenseParams : DenseParams<MappedMatrix> {
  TensorMap result;  // With `stages_result`.
  int stage_bytes;   // That TMA loads.
};

}  // namespace fmha
