// The backward computation's kernels, as far as both families share them.
#pragma once

#include "attention/params/backward_scratch.h"
#include "attention/params/extras.h"
#include "base/schedule.h"
#include "base/tensor.h"

namespace fmha {

// What one launch of a backward kernel gives.
//
// A pass holds a tile of keys and walks over the queries or, if it gives no gradient of the keys' side, the
// reverse. Each side has a "score" operand (key, query) and a "value" operand (value, output gradient).
struct Pass {
  bool query_gradient, key_gradient, value_gradient;
  bool in_splits;     // Several blocks share a tile's walk, and each writes its part of the sum as float32.
  bool head_by_head;  // As in Route.
  bool in_order;      // Tiles add to the sums of the queries' gradient in the order of their keys.
  FMHA_FIELDS(Pass, query_gradient, key_gradient, value_gradient, in_splits, head_by_head, in_order);

  FMHA_CONSTEXPR bool kv_stationary() const { return key_gradient || value_gradient; }
  // With none of the three, it gives the gradient of a shift of each query's final scores; see RowSums.
  FMHA_CONSTEXPR bool gives_shift_gradient() const { return !query_gradient && !kv_stationary(); }
  FMHA_CONSTEXPR bool needs_score_gradient() const {
    return query_gradient || key_gradient || !value_gradient;
  }
  FMHA_CONSTEXPR bool gives_qk_gradient() const { return kv_stationary() ? key_gradient : query_gradient; }
  // Whether each step adds its share of the queries' gradient to float32 sums in global memory.
  FMHA_CONSTEXPR bool accumulates_dq() const { return query_gradient && kv_stationary(); }
};

struct SideBatches {
  BatchMap qk, vdo;
};

// What a pass is told, besides where its operands are.
struct BackwardJob {
  void* qk_gradient;  // Or that of the shift.
  void* value_gradient;
  BackwardScratch scratch;
  Schedule schedule;  // Its heads are the held side's, times `parts`.
  Band band;          // Its rows are the held side's.
  int group;          // Query heads for each key head.
  int splits;
  float scale;
  const float* lse;
  Extras extras;
  SideBatches stationary_batches, streamed_batches;
  const void* key_centers;  // [batch, key head, dim]
  const bool* key_flags;    // [batch, key head]
  int key_heads;
  const float* lse_gradient;  // Null for zeros.

  FMHA_CONSTEXPR Extents gradient_extents() const { return {band.rows, schedule.heads}; }

  FMHA_CONSTEXPR int stationary_head(Pass pass, WorkTile work) const {
    return floor_div(work.head, splits_of(pass));
  }
  FMHA_CONSTEXPR int first_streamed_head(Pass pass, WorkTile work) const {
    return pass.kv_stationary() ? stationary_head(pass, work) * group : floor_div(work.head, group);
  }
  FMHA_CONSTEXPR int query_head(Pass pass, WorkTile work, int gqa_head) const {
    return pass.kv_stationary() ? first_streamed_head(pass, work) + gqa_head : work.head;
  }

  // For the shift pass. As a rule no head is flagged, and it has nothing to do.
  template <Features kFeatures>
  FMHA_CONSTEXPR bool is_idle() const {
    return kFeatures.key_flags && !scratch.header->has_flagged_head;
  }
  FMHA_CONSTEXPR bool is_flagged(WorkTile work) const {
    return key_flags[i64(work.batch) * key_heads + floor_div(work.head, group)];
  }

  template <Features kFeatures, Pass kPass>
  FMHA_CONSTEXPR Band band_of(WorkTile work) const {
    return extras.band_of<kFeatures, kPass.kv_stationary()>(band, work.batch);
  }
  template <Features kFeatures, Pass kPass>
  FMHA_CONSTEXPR auto blocks_of(WorkTile work, int stationary_rows, int block_rows) const {
    if constexpr (kFeatures.key_flags) {
      if (!is_flagged(work)) return TileBlocks<kFeatures.has_block_mask()>{};
    }
    return extras.blocks_of<kFeatures>(band_of<kFeatures, kPass>(work), work.batch,
                                       stationary_head(kPass, work), work.tile, stationary_rows, block_rows);
  }
  FMHA_CONSTEXPR Mainloop mainloop_of(Pass pass, Span positions) const {
    return {positions, pass.kv_stationary() ? group : 1, pass.head_by_head};
  }
  FMHA_CONSTEXPR MainloopState mainloop_start(Pass pass, WorkTile work, Span positions) const {
    const int split = work.head - stationary_head(pass, work) * splits_of(pass);
    return mainloop_of(pass, positions).start(split, splits_of(pass));
  }

 private:
  FMHA_CONSTEXPR int splits_of(Pass pass) const { return pass.in_splits ? splits : 1; }
};

// The kernel before the passes: it fills the statistics and clears the sums.
struct PrepareConfig {
  static constexpr int kThreads = 256, kQueries = 32;

  DType dtype;
  bool tf32;  // The passes round their operands to TF32.
  int value_dim;
  int dq_accum_dims;  // Zero when no pass sums the queries' gradient.
  Sharing sharing;
  bool dropout;  // The output is then the one before its scale.
  FMHA_FIELDS(PrepareConfig, dtype, tf32, value_dim, dq_accum_dims, sharing, dropout);
};

struct PrepareParams {
  const void *output, *output_gradient;
  BatchMap output_batches, output_gradient_batches;
  const float* lse;
  const float* lse_gradient;  // Null for zeros.
  BackwardScratch scratch;
  int queries;
  float kept_scale;
  const bool* key_flags;  // As in BackwardJob.
  int flag_count;
};

// The kernel after a pass that sums the queries' gradient: it scales and rounds the sums.
struct FinishConfig {
  static constexpr int kThreads = 128;

  DType dtype;
  int head_dim;
  DqAccumLayout sums;
  FMHA_FIELDS(FinishConfig, dtype, head_dim, sums);
};

struct FinishParams {
  u16* query_gradient;
  BackwardScratch scratch;
  int queries, batches;
  float scale;
  const float* scales;  // A further factor for each batch, or null.
};

}  // namespace fmha
