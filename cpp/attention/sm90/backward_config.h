// What the host and the sm90 backward kernels agree on. A config is fixed when its kernel is compiled.
#pragma once

#include "attention/params/backward.h"
#include "base/fragment.h"
#include "base/sm90_block.h"
#include "base/swizzle.h"

namespace fmha {

struct Sm90BackwardConfig {
  static constexpr int kConsumers = 2, kStreamedQkStages = 2;
  // For the barriers and the scheduler. Head dim 128 leaves no more shared memory.
  static constexpr int kControlBytes = 384;
  static constexpr int kStationaryRows = kConsumers * fragment::kWarpgroupRows;

  DType dtype;
  int head_dim, value_dim;
  Pass pass;
  int block_rows;
  int stationary_qk_stages, streamed_vdo_stages;
  bool stores_first;  // The first tile to reach a piece of dQ stores it, so that nothing has to zero it.
  bool rotates;       // Tiles start at different blocks, so that they do not all wait for one store.
  bool addends;       // The GEMMs subtract the LSE and delta; see backward/addends.h.
  bool counts_tiles;  // So that the postprocess kernel can start on the heads that are complete.
  // Whether the consumers keep a stationary tile in registers, which saves reading it in each step.
  bool qk_in_registers, vdo_in_registers;
  int transposed_stages;  // In TF32, of the streamed tiles' K-major copies, which the gradients' GEMMs take.
  Features features;
  FMHA_FIELDS(Sm90BackwardConfig, dtype, head_dim, value_dim, pass, block_rows, stationary_qk_stages,
              streamed_vdo_stages, stores_first, rotates, addends, counts_tiles, qk_in_registers,
              vdo_in_registers, transposed_stages, features);

  FMHA_CONSTEXPR bool centers_tile() const { return features.centers_keys && pass.accumulates_dq(); }

  // The consumers split a step's dQ by slabs of the head dim or, if there is only one slab, by queries.
  FMHA_CONSTEXPR DqAccumLayout dq_accum() const {
    const int slabs = swizzle::slabs(head_dim);
    return {.chunk_queries = block_rows * slabs / kConsumers,
            .dims = slabs * swizzle::kSlabColumns,
            .run = 4,
            .has_semaphores = stores_first,
            .counts_tiles = counts_tiles};
  }

  FMHA_CONSTEXPR int shared_bytes() const {
    const auto tile_bytes = [&](int rows, int columns) {
      return swizzle::tile_bytes(rows, columns, bytes_of(dtype));
    };
    const auto transposed_bytes = [&](int dim) {
      return tile_bytes(round_up(dim, swizzle::slab_columns(4)), block_rows);
    };
    int bytes =
        stationary_qk_stages * tile_bytes(kStationaryRows, head_dim) +
        kStreamedQkStages * tile_bytes(block_rows, head_dim) +
        streamed_vdo_stages * tile_bytes(block_rows, value_dim) +
        transposed_stages * (transposed_bytes(head_dim) + pass.value_gradient * transposed_bytes(value_dim)) +
        kStreamedQkStages * block_rows * (addends ? sizeof(lse_delta::Addends) : lse_delta::kBytesPerQuery) +
        kControlBytes;
    if (addends) bytes += 3 * 8 * sizeof(lse_delta::Addends);
    if (pass.needs_score_gradient()) bytes += tile_bytes(kStationaryRows, value_dim);
    bytes += features.bias.stages * (pass.kv_stationary() ? swizzle::tile_bytes(block_rows, kStationaryRows)
                                                          : swizzle::tile_bytes(kStationaryRows, block_rows));
    if (centers_tile()) bytes += swizzle::tile_bytes(kStationaryRows, head_dim) + head_dim * 2;
    if (pass.accumulates_dq()) {
      bytes += 2 * swizzle::tile_bytes(block_rows, kStationaryRows) + block_rows * dq_accum().dims * 4;
    }
    return round_up(bytes, swizzle::kPeriodBytes);
  }
};

// The backward kernels for heads that are too wide for that one. See docs/internals/wide-heads.md.
struct Sm90ScoresConfig {
  static constexpr int kConsumers = 2, kRows = kConsumers * fragment::kWarpgroupRows, kStages = 5;

  DType dtype;
  int head_dim, value_dim;
  Pass pass;
  Features features;
  FMHA_FIELDS(Sm90ScoresConfig, dtype, head_dim, value_dim, pass, features);

  FMHA_CONSTEXPR int shared_bytes() const {
    return 2 * (kStages * swizzle::tile_bytes(kRows, swizzle::kSlabColumns) +
                swizzle::tile_bytes(kRows, kRows)) +
           swizzle::kPeriodBytes;
  }
};

struct Sm90GradientsConfig {
  static constexpr int kConsumers = 2, kRows = Sm90ScoresConfig::kRows, kStepRows = 64, kStages = 4;

  DType dtype;
  int head_dim, value_dim;
  int slice_dim;  // A thread block computes this many columns of one gradient.
  Pass pass;
  Features features;
  FMHA_FIELDS(Sm90GradientsConfig, dtype, head_dim, value_dim, slice_dim, pass, features);

  FMHA_CONSTEXPR int qk_slices() const { return ceil_div(head_dim, slice_dim); }
  FMHA_CONSTEXPR int slices() const {
    return qk_slices() + pass.value_gradient * ceil_div(value_dim, slice_dim);
  }
  FMHA_CONSTEXPR int shared_bytes() const {
    return kStages * (swizzle::tile_bytes(kRows, kStepRows) + swizzle::tile_bytes(kStepRows, slice_dim)) +
           swizzle::kPeriodBytes;
  }
};

// The heads of the array of a chunk's scores, [batch and head, query, 2, key].
enum StoredScores { kStoredP, kStoredDs };

template <Features kFeatures>
struct SideMapRows {
  MapRows qk, vdo;

  FMHA_CONSTEXPR SideMapRows(const SideBatches& batches, const SideExtents& extents, int batch, int length)
      : qk(MapRows::of<kFeatures.bounds>(batches.qk.of_operand<kFeatures.sharing>(batch), extents.qk,
                                         length)),
        vdo(MapRows::of<kFeatures.bounds>(batches.vdo.of_operand<kFeatures.sharing>(batch), extents.vdo,
                                          length)) {}
};

struct Sm90BackwardParams {
  TensorMap stationary_qk, stationary_vdo, streamed_qk, streamed_vdo, bias, scores;
  SideExtents stationary_extents, streamed_extents;
  BackwardJob job;
  Span chunk;                            // The blocks of keys that `scores` holds.
  int sharing_examples, example_splits;  // Of the pass for a shared bias.
};

}  // namespace fmha
