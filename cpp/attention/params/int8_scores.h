// Q and K in int8, for precision="8bit"; docs/internals/8-bit-attention.md gives the arithmetic.
#pragma once

#include "attention/params/extras.h"
#include "base/tensor.h"

namespace fmha {

// With a query's terms q and a key's k, and the dot product of their codes, their own dot product is
// (codes * q.scale + k.addend) * k.scale + q.addend.
struct alignas(8) RowTerms {
  float scale, addend;
};

// Of one channel of a key head, and of its group of query heads.
struct alignas(16) ChannelStatistics {
  float query_mean, key_mean;
  float balance, inverse_balance;  // Factors for the queries and for the keys.
};

struct Int8Config {
  static constexpr int kRotatedColumns = 32;  // So many adjacent channels are mixed.
  // For the kernel that finds the statistics. Half of its warps sample each side.
  static constexpr int kSamplingWarps = 16, kWarpSamples = 16;
  // For the one that rounds.
  static constexpr int kThreads = 256, kLaneColumns = 16, kLaneRows = 8;

  DType dtype;
  int head_dim;
  bool bounds;
  FMHA_FIELDS(Int8Config, dtype, head_dim, bounds);

  FMHA_CONSTEXPR int columns() const { return round_up(head_dim, kRotatedColumns); }
  FMHA_CONSTEXPR int row_lanes() const { return columns() <= 64 ? 4 : columns() <= 128 ? 8 : 16; }
  FMHA_CONSTEXPR int block_rows() const { return kThreads / row_lanes() * kLaneRows; }
  FMHA_CONSTEXPR int sampling_shared_bytes() const {
    return kSamplingWarps * (2 * columns() + 1) * sizeof(float);
  }
};

// The queries' or the keys'.
struct Int8Side {
  const void* source;
  Extents extents;
  int heads;
  signed char* codes;  // [batch, head, row, column]
  RowTerms* terms;     // [batch, head, padded row]

  FMHA_CONSTEXPR int padded_rows() const { return round_up(extents.rows, 2); }  // For TMA.
  FMHA_CONSTEXPR Extents code_extents() const { return Extents::dense(extents.rows, heads, true); }
  FMHA_CONSTEXPR RowTerms* terms_of(int batch, int head) const {
    return terms + (i64(batch) * heads + head) * padded_rows();
  }
};

struct Int8Params {
  Int8Side queries, keys;
  ChannelStatistics* statistics;  // [batch, key head, column]
  const Bounds* bounds;
  int query_blocks;  // The rounding kernel's other thread blocks take keys.

  template <Int8Config kConfig>
  FMHA_CONSTEXPR int length(int batch, bool of_keys) const {
    const int rows = (of_keys ? keys : queries).extents.rows;
    if constexpr (!kConfig.bounds) return rows;
    return clamp(load_operand(of_keys ? &bounds[batch].keys : &bounds[batch].queries), 0, rows);
  }
};

}  // namespace fmha
