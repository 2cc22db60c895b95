// What the host and the sm90 forward kernels agree on. A config is fixed when its kernel is compiled.
#pragma once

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
              block_keys, query_stages, key_stages, value_stages, transposed_stages, queries_in_registers,
              staging_columns, features, kv);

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
                          ? round_up(block_keys * sizeof(KeyTerms), swizzle::kPeriodBytes)
                          : 0;
    return round_up(query_stages * swizzle::tile_bytes(tile_rows(), head_dim, qk_bytes) +
                        key_stages * (swizzle::tile_bytes(block_keys, key_chunk_dim, qk_bytes) + terms) +
                        value_stages * swizzle::tile_bytes(block_keys, slice_dim, bytes_of(dtype)) +
                        transposed_bytes() + swizzle::tile_bytes(tile_rows(), staging_columns) +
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

}  // namespace fmha
