// What the host and the warp family's kernels agree on. A config is fixed when its kernel is compiled.
#pragma once

#include "attention/params/backward.h"
#include "attention/params/forward.h"
#include "base/warp_tiling.h"

namespace fmha {

// Shared memory holds the resident queries, then the stages.
struct WarpForwardConfig {
  WarpTiling tiling;
  Chunking qk;
  int value_dim;
  int slice;  // How many columns of O a block computes. Each slice recomputes S.
  Features features;
  KvFormat kv;
  bool split_kv;   // As SplitKv says, with no tile list.
  bool one_block;  // It holds all the keys, in one chunk. So there is no loop, and V is loaded along with K.
  int stages = kWarpStages;  // Only a head dim of one chunk may have more.
  FMHA_FIELDS(WarpForwardConfig, tiling, qk, value_dim, slice, features, kv, split_kv, one_block, stages);

  // Packed GQA heads need not divide the tile, since it is then the only one, or listed.
  FMHA_CONSTEXPR int tile_queries() const { return tiling.stationary_rows() / features.packed_gqa_heads; }
  FMHA_CONSTEXPR int slices() const { return ceil_div(value_dim, slice); }
  FMHA_CONSTEXPR int stage_bytes() const {
    return greatest(qk.stage_bytes(tiling), tiling.block_bytes(slice));
  }
  FMHA_CONSTEXPR int shared_bytes() const { return qk.resident_bytes(tiling) + stages * stage_bytes(); }
};

struct WarpForwardParams {
  const void* query;
  KvArrays kv;
  void* output;
  ForwardJob job;
  SplitKv split_kv;
  void* unscaled_output;  // The output before dropout's scale, or null.
};

// Shared memory holds the resident qk rows, the resident vdo rows, dS, then the stages.
//
// A step's last stage has what the gradients' GEMMs need: columns of the streamed qk and vdo, and the LSE and
// delta. If the pass is "whole" these are all the columns, they also give S and dP, and the step has no other
// stage.
struct WarpBackwardConfig {
  WarpTiling tiling;
  Pass pass;
  Chunking qk, vdo;
  int slice;         // How many columns of its one gradient a block computes, or zero for a whole pass.
  int dq_accum_run;  // As in DqAccumLayout.
  Features features;
  FMHA_FIELDS(WarpBackwardConfig, tiling, pass, qk, vdo, slice, dq_accum_run, features);

  FMHA_CONSTEXPR bool whole() const { return slice == 0; }
  FMHA_CONSTEXPR int qk_columns() const { return whole() ? qk.chunk : pass.gives_qk_gradient() ? slice : 0; }
  FMHA_CONSTEXPR int vdo_columns() const { return whole() ? vdo.chunk : pass.value_gradient ? slice : 0; }
  FMHA_CONSTEXPR int slices() const {
    return whole() || pass.gives_shift_gradient() ? 1
                                                  : ceil_div(pass.value_gradient ? vdo.dim : qk.dim, slice);
  }

  // Warps compute a step's partial dQ in pieces of kDqPieceDims dims x a chunk of queries.
  static constexpr int kDqPieceDims = 32;
  FMHA_CONSTEXPR DqAccumLayout dq_accum() const {
    const bool plenty = tiling.block_rows / 32 * ceil_div(qk.dim, kDqPieceDims) >= tiling.warps;
    return {.chunk_queries = plenty ? 32 : 16,
            .dims = round_up(qk.dim, swizzle::kSlabColumns),
            .run = dq_accum_run};
  }

  FMHA_CONSTEXPR int resident_vdo_offset() const { return qk.resident_bytes(tiling); }
  FMHA_CONSTEXPR int dS_offset() const {
    return resident_vdo_offset() + (pass.needs_score_gradient() ? vdo.resident_bytes(tiling) : 0);
  }
  FMHA_CONSTEXPR int stages_offset() const {
    return dS_offset() + (pass.accumulates_dq() ? tiling.stationary_bytes(tiling.block_rows) : 0);
  }
  FMHA_CONSTEXPR int shared_bytes() const { return stages_offset() + kWarpStages * stage_bytes(); }

  // Within a step's last stage.
  FMHA_CONSTEXPR int streamed_vdo_offset() const { return tiling.block_bytes(qk_columns()); }
  FMHA_CONSTEXPR int lse_delta_offset() const {
    return streamed_vdo_offset() + tiling.block_bytes(vdo_columns());
  }

  FMHA_CONSTEXPR int stage_bytes() const {
    const int last =
        lse_delta_offset() + pass.kv_stationary() * tiling.block_rows * lse_delta::kBytesPerQuery;
    return greatest(
        last, greatest(qk.stage_bytes(tiling), pass.needs_score_gradient() ? vdo.stage_bytes(tiling) : 0));
  }
};

struct WarpBackwardParams {
  const void *stationary_qk, *stationary_vdo, *streamed_qk, *streamed_vdo;
  SideExtents stationary_extents, streamed_extents;
  BackwardJob job;
};

struct WarpShortConfig {
  DType dtype;
  Atom atom;
  int queries, keys;  // Padded.
  int head_dim, value_dim;
  bool grouped;             // Several query heads share a key head.
  bool sums_bias_gradient;  // In registers, over a thread block's examples.
  Features features;
  FMHA_FIELDS(WarpShortConfig, dtype, atom, queries, keys, head_dim, value_dim, grouped, sums_bias_gradient,
              features);

  FMHA_CONSTEXPR int first_bias_gradient() const {
    int i = 0;
    while (i + 1 < BiasFeatures::kMost && !features.bias.of[i].gradient) ++i;
    return i;
  }

  enum Tile { kQ, kDo, kK, kV, kP, kDs, kTiles };  // In shared memory.

  FMHA_CONSTEXPR int offset_of(Tile tile) const {
    const int rows[] = {queries, queries, keys, keys, queries, queries};
    const int columns[] = {head_dim, value_dim, head_dim, value_dim, keys, keys};
    int offset = 0;
    for (int i = 0; i < tile; ++i) offset += swizzle::tile_bytes(rows[i], columns[i], bytes_of(dtype));
    return offset;
  }
  FMHA_CONSTEXPR int shared_bytes() const { return offset_of(kTiles); }
  FMHA_CONSTEXPR int threads() const { return greatest(queries, keys) / fragment::kWarpRows * kWarpSize; }
};

struct WarpShortParams {
  const void *query, *output_gradient, *key, *value;
  SideExtents query_extents, key_extents;
  BackwardJob job;  // As for a pass with Q stationary.
  void* key_gradient;
  Extents key_gradient_extents;  // And dV's.
  int batches, examples;         // In all, and for each thread block.
};

}  // namespace fmha
