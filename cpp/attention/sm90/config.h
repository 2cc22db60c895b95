// What the host and the sm90 kernels agree on. A config is fixed when its kernel is compiled.
#pragma once

#include "attention/params/backward.h"
#include "attention/params/forward.h"
#include "attention/params/int8_scores.h"
#include "base/fragment.h"
#include "base/sm90_block.h"
#include "base/swizzle.h"

namespace fmha {

// The producer's threads copy K and V by themselves, where TMA cannot.
FMHA_CONSTEXPR bool is_gathered(const KvFormat& kv) { return kv.page_size > 0 || kv.is_8_bit(); }

// A consumer's rows hold whole queries, with all their packed GQA heads. Any others are unused.
FMHA_CONSTEXPR int consumer_queries(const Features& features) {
  return fragment::kWarpgroupRows / features.packed_gqa_heads;
}

struct Sm90ForwardConfig {
  DType dtype;
  DType qk_dtype;  // That, or int8.
  int head_dim, value_dim;
  int key_chunk_dim, slice_dim;  // The columns of a stage of K, and of V. Up to 256, they are all of them.
  int consumers;                 // Each takes 64 of the tile's queries.
  int block_keys;
  int query_stages, key_stages, value_stages;
  int transposed_stages;  // Of V in TF32.
  bool queries_in_registers;
  int staging_columns;  // How many columns of O a warp's staging buffer holds. With none, O is stored
                        // directly.
  Features features;
  KvFormat kv;
  FMHA_FIELDS(Sm90ForwardConfig, dtype, qk_dtype, head_dim, value_dim, key_chunk_dim, slice_dim, consumers,
              block_keys, query_stages, key_stages, value_stages, transposed_stages, queries_in_registers, staging_columns,
              features, kv);

  FMHA_CONSTEXPR int tile_rows() const { return consumers * fragment::kWarpgroupRows; }
  FMHA_CONSTEXPR int tile_queries() const { return consumers * consumer_queries(features); }
  FMHA_CONSTEXPR int slices() const { return ceil_div(value_dim, slice_dim); }
  FMHA_CONSTEXPR bool gathers() const { return is_gathered(kv); }
  FMHA_CONSTEXPR int transposed_bytes() const {
    return transposed_stages * swizzle::tile_bytes(round_up(slice_dim, kWarpSize), block_keys, sizeof(float));
  }

  FMHA_CONSTEXPR int shared_bytes() const {
    const int qk_bytes = bytes_of(qk_dtype),
              terms = qk_dtype == DType::kInt8
                          ? round_up(block_keys * sizeof(RowTerms), swizzle::kPeriodBytes)
                          : 0;
    return round_up(query_stages * swizzle::tile_bytes(tile_rows(), head_dim, qk_bytes) +
                        key_stages * (swizzle::tile_bytes(block_keys, key_chunk_dim, qk_bytes) + terms) +
                        value_stages * swizzle::tile_bytes(block_keys, slice_dim, bytes_of(dtype)) + transposed_bytes() +
                        swizzle::tile_bytes(tile_rows(), staging_columns) +
                        features.bias.stages * swizzle::tile_bytes(tile_rows(), block_keys) +
                        sm90::kControlBytes,
                    swizzle::kPeriodBytes);
  }
};

// The forward kernel for a latent cache. Both consumers have the tile's rows, and each half of O's columns.
struct Sm90LatentConfig {
  static constexpr int kConsumers = 2, kBlockKeys = 64;
  // A thread's share of P, and two factors.
  static constexpr int kHandoverBytes = kWarpgroupSize * (kBlockKeys + 2 * sizeof(float));

  DType dtype;
  int head_dim, value_dim;
  int stages;
  bool reads_once;  // No two tiles are expected to have the same keys, so L2 need not keep them.
  Features features;
  KvFormat kv;
  FMHA_FIELDS(Sm90LatentConfig, dtype, head_dim, value_dim, stages, reads_once, features, kv);

  FMHA_CONSTEXPR int slice_dim() const {
    return round_up(ceil_div(value_dim, kConsumers), swizzle::kSlabColumns);
  }
  FMHA_CONSTEXPR int padded_dim() const {
    return greatest(round_up(head_dim, swizzle::kSlabColumns), kConsumers * slice_dim());
  }
  FMHA_CONSTEXPR int shared_bytes() const {
    return round_up(swizzle::tile_bytes(fragment::kWarpgroupRows, padded_dim()) +
                        stages * swizzle::tile_bytes(kBlockKeys, padded_dim()) + kHandoverBytes +
                        sm90::kControlBytes,
                    swizzle::kPeriodBytes);
  }
};

struct Sm90ForwardParams {
  TensorMap query, key, value, output_map, bias;
  ForwardJob job;
  KvArrays kv;
  int batches;
  void* output;
  void* unscaled_output;  // The output before dropout's scale, or null.
  Int8Side int8_queries;
  TensorMap key_terms;
};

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
  bool addends;       // The GEMMs subtract the LSE and delta; see addends.h.
  bool counts_tiles;  // So that the postprocess kernel can start on the heads that are complete.
  Features features;
  FMHA_FIELDS(Sm90BackwardConfig, dtype, head_dim, value_dim, pass, block_rows, stationary_qk_stages,
              streamed_vdo_stages, stores_first, rotates, addends, counts_tiles, features);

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
    int bytes =
        stationary_qk_stages * swizzle::tile_bytes(kStationaryRows, head_dim) +
        kStreamedQkStages * swizzle::tile_bytes(block_rows, head_dim) +
        streamed_vdo_stages * swizzle::tile_bytes(block_rows, value_dim) +
        kStreamedQkStages * block_rows * (addends ? sizeof(lse_delta::Addends) : lse_delta::kBytesPerQuery) +
        kControlBytes;
    if (addends) bytes += 3 * 8 * sizeof(lse_delta::Addends);
    if (pass.needs_score_gradient()) bytes += swizzle::tile_bytes(kStationaryRows, value_dim);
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
