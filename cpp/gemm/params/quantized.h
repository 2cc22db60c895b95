// Configs and parameters of the quantized matmul: y[M, N] = x[M, K] @ weight + bias.
//
// K and N are the weight's inputs and outputs, or the reverse if `transposed`, which gives the gradient of x.
// If it is `ragged`, the rows are in consecutive groups, and each group has its own weight and bias.
#pragma once

#include "base/schedule.h"
#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/vector.h"
#include "base/warp_tiling.h"
#include "gemm/params/rounding.h"
#include "gemm/params/weight_format.h"

namespace fmha {

// A lane's accumulators for two adjacent rows of two adjacent columns of y, column by column. A warp's cover
// a "patch" of kPatchM rows and 16 columns.
using AccumVector = Vector<float, 4>;
constexpr int kPatchM = 8;

struct QuantizedTiling {
  DType dtype;
  DType mma_dtype;  // The same, or the 8-bit type that x has been rounded to.
  WeightFormat format;
  bool transposed, ragged;
  bool odd_n;          // Then y's pairs of columns are not aligned.
  bool halves;         // A tile that has only half of its rows takes about half the time.
  bool paired;         // A cluster of two blocks takes adjacent tiles, and each loads half of x for both.
  bool one_tile_high;  // y is one row of tiles, which are then found without divisions.
  int m, n;            // Of a thread block's tile.
  int k;               // Of a stage.
  int slices;          // Groups of warps that take alternate K tiles (sliced-K), each with its own pipeline.
  int stages;          // For each slice.
  int table_copies;    // With one for each lane, lookups have no bank conflicts.
  int batch_runs;      // As in Sharing.
  FMHA_FIELDS(QuantizedTiling, dtype, mma_dtype, format, transposed, ragged, odd_n, halves, paired,
              one_tile_high, m, n, k, slices, stages, table_copies, batch_runs);

  FMHA_CONSTEXPR bool is_8bit() const { return bytes_of(mma_dtype) == 1; }
  FMHA_CONSTEXPR bool rounds_weights() const {
    return mma_dtype == DType::kInt8 && !format.is_int8_by_channel();
  }
  // Weights are rounded to int8 by way of float16.
  FMHA_CONSTEXPR DType decoded_dtype() const { return is_8bit() ? DType::kFloat16 : dtype; }
  FMHA_CONSTEXPR int blocks_together() const { return paired ? 2 : 1; }

  // Of the weight, in a stage.
  FMHA_CONSTEXPR int inputs() const { return transposed ? n : k; }
  FMHA_CONSTEXPR int outputs() const { return transposed ? k : n; }

  FMHA_CONSTEXPR Box x_box() const {
    return {halves ? m / 2 : m, swizzle::slab_columns(bytes_of(mma_dtype)), bytes_of(mma_dtype), true};
  }
  FMHA_CONSTEXPR Box code_box() const {
    return {.rows = inputs() / format.codes_in_byte(),
            .columns = outputs(),
            .value_bytes = 1,
            .swizzled = true,
            .fetches_lines = transposed || n == swizzle::kRowBytes};
  }
  FMHA_CONSTEXPR Box scale_box() const {
    return {format.scale_rows(inputs()), outputs(), bytes_of(format.scale_dtype), false};
  }
  FMHA_CONSTEXPR Box extra_box() const {
    return {format.is_asymmetric() ? scale_box().rows : 1, outputs(), format.extra_bytes(), false};
  }

  // As in RoundedOperands.
  FMHA_CONSTEXPR int inverse_bytes() const { return rounds_weights() ? n * int(sizeof(float)) : 0; }

  FMHA_CONSTEXPR int codes_offset() const { return swizzle::tile_bytes(m, k, bytes_of(mma_dtype)); }
  FMHA_CONSTEXPR int scales_offset() const { return codes_offset() + code_box().bytes(); }
  FMHA_CONSTEXPR int extras_offset() const {
    return round_up(scales_offset() + scale_box().bytes(), swizzle::kRowBytes);
  }
  FMHA_CONSTEXPR int inverses_offset() const { return extras_offset() + extra_box().bytes(); }
  FMHA_CONSTEXPR int weight_bytes() const {
    return code_box().bytes() + scale_box().bytes() + extra_box().bytes() + inverse_bytes();
  }
  FMHA_CONSTEXPR int stage_bytes() const {
    return round_up(inverses_offset() + inverse_bytes(), swizzle::kPeriodBytes);
  }

  // Other codes go straight into a float's bits.
  FMHA_CONSTEXPR bool uses_lookup_table() const {
    return !format.is_integer() && format.codec != Codec::kFp8;
  }
  // Whether x's dtype lacks digits for the stored scales and offsets. Those of 4-bit floats do not count:
  // their levels have so few digits that a block's weights round alike in any case. Nor do any on the way to
  // int8.
  FMHA_CONSTEXPR bool has_wide_scales() const {
    return !is_8bit() && format.scale_dtype != dtype &&
           (format.scale_dtype == DType::kFloat16 || format.scale_dtype == DType::kFloat32);
  }
  // Otherwise two levels are scaled at once, in 16 bits. Those cannot hold both 8-bit levels and the steps of
  // a wide offset.
  FMHA_CONSTEXPR bool scales_in_float32() const {
    return !is_8bit() && format.bits == 8 &&
           (!format.is_integer() || (format.codec == Codec::kOffsets && has_wide_scales()));
  }
  // Decoded weights are multiplied by this, and the epilogue divides by it. Otherwise a small scale or offset
  // would be subnormal in float16, and all of its block's weights would err the same way. The scales of
  // integers need less, since their levels are small; see Levels.
  FMHA_CONSTEXPR float gain() const {
    if (mma_dtype != DType::kFloat16 || scales_in_float32()) return 1;
    return !format.is_integer() ? 32 : format.bits == 8 || format.codec == Codec::kOffsets ? 8 : 1;
  }

  FMHA_CONSTEXPR int table_offset() const { return slices * stages * stage_bytes(); }
  FMHA_CONSTEXPR int mainloop_bytes() const {
    return table_offset() + (uses_lookup_table() ? 256 * table_copies * 4 : 0);
  }

  FMHA_CONSTEXPR int patches() const { return m / kPatchM * (n / fragment::kWarpRows); }
  // For the partial sums that one of `splits` blocks adds up; see PartialSums.
  FMHA_CONSTEXPR int partial_sum_bytes(int splits) const {
    const int sources = splits * slices;
    return slices * ceil_div(patches(), sources) * (sources - 1) * kWarpSize * int(sizeof(AccumVector));
  }
};

// The K at which each of a thread block's stages starts.
struct KRange {
  int first, step, end;
};

struct QuantizedTile {
  int batch;    // Of the operands. In a ragged matmul, the group is its last dim.
  int y_batch;  // Without the group.
  Span rows;    // Empty for a spare tile of a ragged matmul, or a half tile beyond M.
  int first_n;
  int k;  // Or zero, for rows that are in no group.
};

template <class Matrix>
struct QuantizedOperands {
  Matrix x, codes, scales, extras;
};

struct RaggedGroups {
  static constexpr int kMostRows = 1 << 25;  // So that a warp's sum of row counts fits an int.

  const int* sizes;
  const int* starts;  // May be null. Only the first group's is read.
  BatchMap batches;
  int count;
};

struct QuantizedJob {
  int m, n, k;
  QuantizedOperands<GlobalMatrix> operands;
  const float* table;
  const void* bias;  // May be null.
  u16* y;
  AccumVector* split_k_partials;  // For GlobalSplitKReduce.
  DType bias_dtype;
  BatchMap table_batches, bias_batches;
  RaggedGroups groups;
  Schedule schedule;  // Its tiles are those along N, and its heads those along M.
  int k_splits;       // Thread blocks for each tile of y.
  int halved;         // So many of the schedule's last tiles count as two each, to fill the last wave.
  RoundedOperands rounded;

  FMHA_CONSTEXPR int tiles() const { return schedule.size() + halved; }

  FMHA_CONSTEXPR i64 partial_index(int split, int batch, int row, int column) const {
    return ((i64(split) * schedule.batches + batch) * ceil_div(m, 2) + row / 2) * ceil_div(n, 2) + column / 2;
  }
};

struct Sm90QuantizedParams {
  QuantizedJob job;
  QuantizedOperands<MappedMatrix> maps;
};

struct Sm90QuantizedConfig {
  static constexpr int kConsumers = 2;  // They share a tile of 128 along N, or are the slices of one of 64.

  QuantizedTiling tiling;
  int k_splits;  // The cluster size: split-K is reduced within a cluster.
  int blocks_per_sm;
  bool follows_gather;  // It starts while the kernel before it still writes x.
  FMHA_FIELDS(Sm90QuantizedConfig, tiling, k_splits, blocks_per_sm, follows_gather);

  // Otherwise blocks are persistent, and store straight from their accumulators.
  FMHA_CONSTEXPR bool has_partial_sums() const { return k_splits * tiling.slices > 1; }
  // Small ones have memory of their own, so that a warp can send them while others are in the main loop.
  FMHA_CONSTEXPR bool sums_reuse_stages() const { return tiling.m > 32; }
  FMHA_CONSTEXPR int partial_sum_offset() const { return sums_reuse_stages() ? 0 : tiling.mainloop_bytes(); }
  // Each consumer has its own; see Rescaling.
  FMHA_CONSTEXPR int row_scales_offset(int consumer) const {
    return tiling.mainloop_bytes() + consumer * tiling.is_8bit() * tiling.m * int(sizeof(RowScale));
  }
  FMHA_CONSTEXPR int control_offset() const {
    const int end = has_partial_sums() ? partial_sum_offset() + tiling.partial_sum_bytes(k_splits) : 0;
    return greatest(row_scales_offset(kConsumers), end);
  }
  FMHA_CONSTEXPR int shared_bytes() const { return control_offset() + sm90::kControlBytes; }
};

struct WarpQuantizedConfig {
  QuantizedTiling tiling;
  Atom atom;
  int row_tiles;  // Each warp has this many tiles of 16 along N.
  FMHA_FIELDS(WarpQuantizedConfig, tiling, atom, row_tiles);

  FMHA_CONSTEXPR int slice_warps() const { return tiling.n / (row_tiles * fragment::kWarpRows); }
  FMHA_CONSTEXPR int threads() const { return tiling.slices * slice_warps() * kWarpSize; }
  FMHA_CONSTEXPR int shared_bytes() const {
    return greatest(tiling.mainloop_bytes(), tiling.partial_sum_bytes(1));
  }
};

struct RoundingConfig {
  DType dtype, mma_dtype;
  WeightFormat format;
  int threads;  // Of a block, which takes one row of x.
  int runs;     // Of that row, for each thread.
  int batch_runs;
  FMHA_FIELDS(RoundingConfig, dtype, mma_dtype, format, threads, runs, batch_runs);
};

constexpr int kSplitKReduceThreads = 128;

}  // namespace fmha
