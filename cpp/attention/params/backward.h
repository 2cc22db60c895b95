// The configs and parameters that both families' backward kernels share.
#pragma once

#include "attention/params/backward_scratch.h"
#include "attention/params/extras.h"
#include "base/schedule.h"
#include "base/tensor.h"

namespace fmha {

// Which gradients one launch of a backward kernel computes.
//
// A pass that computes dK or dV keeps a tile of K and V stationary and streams blocks of Q and dO; any other
// does the reverse. So in names, "qk" is Q or K and "vdo" is V or dO, whichever that side has.
struct Pass {
  bool query_gradient, key_gradient, value_gradient;
  bool in_splits;     // Several blocks share a tile's main loop, and each writes a float32 partial sum.
  bool head_by_head;  // As in Mainloop.
  bool in_order;      // Deterministic: tiles add to dQ's accumulator in the order of their keys.
  // For wide heads, the first pass computes P and dS as one for dQ would, and stores them for the others.
  bool stores_scores, loads_scores;
  // Whether it gives only the gradient of a bias that examples share, or leaves that to the pass that does.
  bool sums_bias, omits_bias;
  FMHA_FIELDS(Pass, query_gradient, key_gradient, value_gradient, in_splits, head_by_head, in_order,
              stores_scores, loads_scores, sums_bias, omits_bias);

  FMHA_CONSTEXPR bool kv_stationary() const { return key_gradient || value_gradient; }
  // With no gradient it is the shift pass, which computes each row's sum of dS; see DsRowSums.
  FMHA_CONSTEXPR bool gives_shift_gradient() const {
    return !query_gradient && !kv_stationary() && !sums_bias;
  }
  FMHA_CONSTEXPR bool needs_score_gradient() const {
    return query_gradient || key_gradient || !value_gradient;
  }
  FMHA_CONSTEXPR bool gives_qk_gradient() const { return kv_stationary() ? key_gradient : query_gradient; }
  // Whether each step adds its partial dQ to a float32 accumulator in global memory.
  FMHA_CONSTEXPR bool accumulates_dq() const { return query_gradient && kv_stationary(); }
};

struct SideBatches {
  BatchMap qk, vdo;
};
struct SideExtents {
  Extents qk, vdo;
};

// A pass's parameters, besides the addresses of Q, K, V and dO.
struct BackwardJob {
  void* qk_gradient;  // dK if K is stationary; otherwise dQ, or the shift pass's row sums.
  void* value_gradient;
  Extents gradient_extents;  // Of both. The heads are the schedule's.
  BackwardScratch scratch;
  Schedule schedule;  // Its heads are the stationary side's, times `splits`.
  u32* tile_counter;  // As in ForwardJob.
  Band band;          // Its rows are the stationary side's.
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

  FMHA_CONSTEXPR int stationary_head(Pass pass, WorkTile work) const {
    return floor_div(work.head, splits_of(pass));
  }
  FMHA_CONSTEXPR int first_streamed_head(Pass pass, WorkTile work) const {
    return pass.kv_stationary() ? stationary_head(pass, work) * group : floor_div(work.head, group);
  }
  FMHA_CONSTEXPR int query_head(Pass pass, WorkTile work, int gqa_head) const {
    return pass.kv_stationary() ? first_streamed_head(pass, work) + gqa_head : work.head;
  }

  template <Features kFeatures, Pass kPass>
  FMHA_CONSTEXPR WorkTile tile_at(int index) const {
    WorkTile work = schedule.at(index);
    if (kFeatures.has_block_mask() && extras.block_mask.is_ranked && work.exists())
      work.tile = extras.block_mask.tile_of_rank(work.batch, stationary_head(kPass, work), work.tile);
    return work;
  }

  // For the shift pass, which usually has no flagged head and so nothing to do.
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

// The preprocess kernel, which stores the LSE and delta and may zero dQ's accumulator.
struct PrepareConfig {
  static constexpr int kThreads = 256, kQueries = 32;

  DType dtype;
  bool tf32;  // The passes round their operands to TF32.
  int value_dim;
  int dq_accum_dims;  // Zero when there is nothing to clear.
  Sharing sharing;
  bool dropout;  // The output is then the one before dropout's scale.
  bool addends;
  FMHA_FIELDS(PrepareConfig, dtype, tf32, value_dim, dq_accum_dims, sharing, dropout, addends);
};

struct PrepareParams {
  const void *output, *output_gradient;
  Extents output_extents;  // Of both.
  BatchMap output_batches, output_gradient_batches;
  const float* lse;
  const float* lse_gradient;  // Null for zeros.
  BackwardScratch scratch;
  int queries;
  float scale, kept_scale;
  const float* scales;    // For each batch, in place of `scale`; or null.
  const bool* key_flags;  // As in BackwardJob.
  int flag_count;
};

// The postprocess kernel, which scales dQ's accumulator and rounds it to the output type.
struct FinishConfig {
  static constexpr int kThreads = 128;

  DType dtype;
  int head_dim;
  DqAccumLayout layout;
  FMHA_FIELDS(FinishConfig, dtype, head_dim, layout);
};

struct FinishParams {
  u16* query_gradient;
  Extents extents;
  BackwardScratch scratch;
  int queries, batches;
  float scale;
  const float* scales;  // A further factor for each batch, or null.
  int group;
  int tiles;  // Of each group, in the last pass.
};

}  // namespace fmha
