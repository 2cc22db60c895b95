// Configs and parameters of the quantized matmul: y[M, N] = x[M, K] @ weight + bias.
//
// K and N are the weight's inputs and outputs, or the reverse if `transposed`, which gives the gradient of x.
#pragma once

#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/warp_tiling.h"
#include "gemm/params/weight_format.h"

namespace fmha {

struct QuantizedTiling {
  static constexpr int kOutputs = swizzle::kRowBytes;  // Of the weight, in a stage.

  DType dtype;
  WeightFormat format;
  bool transposed;
  int m, n;          // Of a thread block's tile.
  int k;             // Of a stage.
  int groups;        // Of warps. They take alternate K tiles (sliced-K), each with its own pipeline.
  int stages;        // For each group.
  int table_copies;  // With one for each lane, lookups have no bank conflicts.
  int batch_runs;    // As in Sharing.
  FMHA_FIELDS(QuantizedTiling, dtype, format, transposed, m, n, k, groups, stages, table_copies, batch_runs);

  FMHA_CONSTEXPR int inputs() const { return transposed ? n : k; }

  FMHA_CONSTEXPR Box x_box() const { return {m, swizzle::kSlabColumns, 2, true}; }

  FMHA_CONSTEXPR Box code_box() const { return {inputs() / format.codes_in_byte(), kOutputs, 1, true}; }
  FMHA_CONSTEXPR Box scale_box() const {
    return {format.scale_rows(inputs()), kOutputs, bytes_of(format.scale_dtype), false};
  }

  FMHA_CONSTEXPR int codes_offset() const { return swizzle::tile_bytes(m, k); }
  FMHA_CONSTEXPR int scales_offset() const { return codes_offset() + code_box().bytes(); }
  FMHA_CONSTEXPR int weight_bytes() const {
    return code_box().bytes() + (format.has_offsets ? 2 : 1) * scale_box().bytes();
  }
  FMHA_CONSTEXPR int stage_bytes() const {
    return round_up(codes_offset() + weight_bytes(), swizzle::kPeriodBytes);
  }

  // 8-bit integers in float16 need none: the byte goes straight into the mantissa.
  FMHA_CONSTEXPR bool uses_lookup_table() const {
    return format.has_table || format.bits == 4 || dtype != DType::kFloat16;
  }
  // An 8-bit code that is looked up has a float32 level. Other levels are scaled in 16 bits.
  FMHA_CONSTEXPR bool scales_in_float32() const { return format.bits == 8 && uses_lookup_table(); }
  // Decoded weights are multiplied by this, and the epilogue divides by it. Otherwise a small scale or offset
  // would be subnormal in float16, and all of its block's weights would err the same way.
  FMHA_CONSTEXPR float gain() const { return dtype == DType::kFloat16 && !scales_in_float32() ? 32 : 1; }

  FMHA_CONSTEXPR int table_offset() const { return groups * stages * stage_bytes(); }
  FMHA_CONSTEXPR int table_bytes() const { return uses_lookup_table() ? 256 * table_copies * 4 : 0; }

  // The epilogue stages the accumulators over the pipeline and the table. Padding avoids bank conflicts.
  FMHA_CONSTEXPR int accum_stride() const { return n + 4; }
  FMHA_CONSTEXPR int shared_bytes() const {
    return greatest(table_offset() + table_bytes(), groups * m * accum_stride() * 4);
  }
};

// The K at which each of a thread block's stages starts.
struct KRange {
  int first, step, end;
};

// A thread block's tile of y, and which split of K it computes.
struct QuantizedTile {
  int batch, first_m, first_n, split;
};

// The adjacent columns of y that a thread stores at once.
constexpr int kEpilogueWidth = 4;

template <class Matrix>
struct QuantizedOperands {
  Matrix x, codes, scales, offsets;
};

struct QuantizedJob {
  QuantizedOperands<GlobalMatrix> operands;
  const float* table;
  const void* bias;  // May be null.
  u16* y;
  float* split_k_partials;  // [split, batch, M, padded N], for GlobalSplitKReduce.
  DType bias_dtype;
  BatchMap table_batches, bias_batches;
  int batches, m, n, k;
  int k_splits;  // Thread blocks for each tile of y.

  FMHA_CONSTEXPR int vectors_per_row() const { return ceil_div(n, kEpilogueWidth); }
  FMHA_CONSTEXPR i64 partial_index(int split, int batch, int row, int column) const {
    return ((i64(split) * batches + batch) * m + row) * vectors_per_row() * kEpilogueWidth + column;
  }

  // M varies faster than N, so that thread blocks that read the same codes run together.
  FMHA_CONSTEXPR QuantizedTile tile(int block, int tile_m, int tile_n, int tile_splits) const {
    const u32 tiles_m = ceil_div(m, tile_m), tiles_n = ceil_div(n, tile_n);
    const u32 index = u32(block) / tile_splits;
    return {int(index / tiles_m / tiles_n), int(index % tiles_m) * tile_m,
            int(index / tiles_m % tiles_n) * tile_n, int(u32(block) % tile_splits)};
  }
};

struct Sm90QuantizedParams {
  QuantizedOperands<MappedMatrix> maps;
  QuantizedJob job;
};

struct Sm90QuantizedConfig {
  static constexpr int kConsumers = QuantizedTiling::kOutputs / fragment::kWarpgroupRows;

  QuantizedTiling tiling;  // With one group.
  int k_splits;            // The cluster size: split-K is reduced within a cluster.
  int blocks_per_sm;
  FMHA_FIELDS(Sm90QuantizedConfig, tiling, k_splits, blocks_per_sm);

  FMHA_CONSTEXPR int shared_bytes() const { return tiling.shared_bytes() + sm90::kControlBytes; }
};

struct WarpQuantizedConfig {
  QuantizedTiling tiling;
  Atom atom;
  int row_tiles;  // Each warp has this many tiles of 16 along N.
  FMHA_FIELDS(WarpQuantizedConfig, tiling, atom, row_tiles);

  FMHA_CONSTEXPR int group_warps() const { return tiling.n / (row_tiles * fragment::kWarpRows); }
  FMHA_CONSTEXPR int threads() const { return tiling.groups * group_warps() * kWarpSize; }
};

constexpr int kSplitKReduceThreads = 128;

}  // namespace fmha
