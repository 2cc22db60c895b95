// How the product kernels cut their work up, and what they are told.
//
// Each of the "tokens", the rows of x, has "results", and each result is a sum over the "depth". These are
// the weight's outputs and inputs, or the reverse in the transposed product, which gives the gradient of x.
#pragma once

#include "base/sm90_block.h"
#include "base/tensor.h"
#include "base/warp_tiling.h"
#include "gemm/params/weight_format.h"

namespace fmha {

struct GemmTiling {
  static constexpr int kOutputs = swizzle::kRowBytes;  // Of the weight, in a slot.

  DType dtype;
  WeightFormat format;
  bool transposed;
  int tokens, results;  // Of a block.
  int depth;            // Of a slot: one buffer of x, codes and scales.
  int groups;           // Of warps in a block. They take turns along the depth, each with its own slots.
  int stages;           // Slots for each group.
  int table_copies;     // With one for each lane, lookups never meet in a bank.
  int batch_runs;       // As in Sharing.
  FMHA_FIELDS(GemmTiling, dtype, format, transposed, tokens, results, depth, groups, stages, table_copies,
              batch_runs);

  FMHA_CONSTEXPR int inputs() const { return transposed ? results : depth; }

  FMHA_CONSTEXPR Box x_box() const { return {tokens, swizzle::kSlabColumns, 2, true}; }

  FMHA_CONSTEXPR Box code_box() const { return {inputs() / format.codes_in_byte(), kOutputs, 1, true}; }
  FMHA_CONSTEXPR Box scale_box() const {
    return {format.scale_rows(inputs()), kOutputs, bytes_of(format.scale_dtype), false};
  }

  FMHA_CONSTEXPR int codes_offset() const { return swizzle::tile_bytes(tokens, depth); }
  FMHA_CONSTEXPR int scales_offset() const { return codes_offset() + code_box().bytes(); }
  FMHA_CONSTEXPR int weight_bytes() const {
    return code_box().bytes() + (format.has_offsets ? 2 : 1) * scale_box().bytes();
  }
  FMHA_CONSTEXPR int slot_bytes() const {
    return round_up(codes_offset() + weight_bytes(), swizzle::kPeriodBytes);
  }

  // A byte set into a float16's fraction is already a number, if a shifted one.
  FMHA_CONSTEXPR bool looks_up() const {
    return format.has_table || format.bits == 4 || dtype != DType::kFloat16;
  }
  // An 8-bit code that is looked up has a float32 level. Other levels are scaled in 16 bits.
  FMHA_CONSTEXPR bool scales_in_float32() const { return format.bits == 8 && looks_up(); }
  // Weights are decoded to this many times their size, and the sums divided by it. Otherwise a small scale
  // or offset would lose digits in float16, and all of its block's weights would err the same way.
  FMHA_CONSTEXPR float gain() const { return dtype == DType::kFloat16 && !scales_in_float32() ? 32 : 1; }

  FMHA_CONSTEXPR int table_offset() const { return groups * stages * slot_bytes(); }
  FMHA_CONSTEXPR int table_bytes() const { return looks_up() ? 256 * table_copies * 4 : 0; }

  // In the end the sums take the place of the slots and the table. The padding spreads them over the banks.
  FMHA_CONSTEXPR int sum_stride() const { return results + 4; }
  FMHA_CONSTEXPR int shared_bytes() const {
    return greatest(table_offset() + table_bytes(), groups * tokens * sum_stride() * 4);
  }
};

// Where each of a block's slots starts.
struct Depths {
  int first, step, end;
};

// A block's results, and its share of their depth.
struct GemmTile {
  int batch, first_token, first_result, part;
};

// A thread finishes this many adjacent results at once.
constexpr int kResultRun = 4;

template <class Matrix>
struct GemmOperands {
  Matrix x, codes, scales, offsets;
};

struct GemmJob {
  GemmOperands<GlobalMatrix> operands;
  const float* table;
  const void* bias;  // May be null.
  u16* y;
  float* partial_sums;  // [part, batch, token, run], where blocks that split the depth cannot meet.
  DType bias_dtype;
  BatchMap table_batches, bias_batches;
  int batches, tokens, results, depth;
  int parts;  // Blocks that split the depth of one tile.

  FMHA_CONSTEXPR int runs() const { return ceil_div(results, kResultRun); }
  FMHA_CONSTEXPR i64 partial_sum_index(int part, int batch, int token, int result) const {
    return ((i64(part) * batches + batch) * tokens + token) * runs() * kResultRun + result;
  }

  // Blocks that read the same codes run together.
  FMHA_CONSTEXPR GemmTile tile(int block, int tile_tokens, int tile_results, int tile_parts) const {
    const u32 down = ceil_div(tokens, tile_tokens), across = ceil_div(results, tile_results);
    const u32 index = u32(block) / tile_parts;
    return {int(index / down / across), int(index % down) * tile_tokens,
            int(index / down % across) * tile_results, int(u32(block) % tile_parts)};
  }
};

struct Sm90GemmParams {
  GemmOperands<MappedMatrix> maps;
  GemmJob job;
};

struct Sm90GemmConfig {
  static constexpr int kConsumers = GemmTiling::kOutputs / fragment::kWarpgroupRows;

  GemmTiling tiling;  // With one group.
  int parts;          // The size of a cluster.
  int resident;       // Blocks on a multiprocessor.
  FMHA_FIELDS(Sm90GemmConfig, tiling, parts, resident);

  FMHA_CONSTEXPR int shared_bytes() const { return tiling.shared_bytes() + sm90::kControlBytes; }
};

struct WarpGemmConfig {
  GemmTiling tiling;
  Atom atom;
  int row_tiles;  // Of 16 results, for each warp.
  FMHA_FIELDS(WarpGemmConfig, tiling, atom, row_tiles);

  FMHA_CONSTEXPR int group_warps() const { return tiling.results / (row_tiles * fragment::kWarpRows); }
  FMHA_CONSTEXPR int threads() const { return tiling.groups * group_warps() * kWarpSize; }
};

constexpr int kSumPartsThreads = 128;

}  // namespace fmha
