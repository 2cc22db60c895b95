// Q and K in int8, for precision="8bit"; docs/internals/8-bit-attention.md gives the arithmetic.
#pragma once

#include "attention/params/extras.h"
#include "base/tensor.h"

namespace fmha {

// A float within 2^22 of this has its difference from it in its low bits, so integers can be added to it.
constexpr float kIntegerOrigin = 0x1.8p23f;

// With the dot product of their codes, that of a query q and a key k is
// (codes + q.inverse_scale * k.addend) * k.scale / q.inverse_scale + q.addend.
struct alignas(8) QueryTerms {
  float inverse_scale;  // It is exact in bfloat16.
  float addend;
};
// In bfloat16, as a row of an MMA's operand.
struct alignas(16) KeyTerms {
  u16 origin, addend[3];  // The addend is their sum.
  u16 scale, zeros[3];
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
  static constexpr int kThreads = 256, kLaneColumns = 16;

  DType dtype;
  int head_dim;
  bool bounds;
  FMHA_FIELDS(Int8Config, dtype, head_dim, bounds);

  FMHA_CONSTEXPR int columns() const { return round_up(head_dim, kRotatedColumns); }
  FMHA_CONSTEXPR int row_lanes() const { return columns() <= 64 ? 4 : columns() <= 128 ? 8 : 16; }
  // Among so many keys, those that one lane of the forward kernel has share a scale.
  FMHA_CONSTEXPR int block_rows() const { return columns() <= 128 ? 128 : 64; }
  FMHA_CONSTEXPR int rows_at_once() const { return kThreads / row_lanes(); }
  FMHA_CONSTEXPR int channels() const { return row_lanes() * kLaneColumns; }
  // Adjacent lanes of the rounding kernel read adjacent statistics.
  FMHA_CONSTEXPR int place_of(int column) const {
    return column % kLaneColumns * row_lanes() + column / kLaneColumns;
  }
  FMHA_CONSTEXPR int sampling_shared_bytes() const {
    return kSamplingWarps * (2 * columns() + 3) * sizeof(float);
  }
};

// The queries' or the keys'.
struct Int8Side {
  const void* source;
  Extents extents;
  int heads;
  const int* used;     // [batch, key head, row], as the operand `used_keys`, or null if every row is.
  signed char* codes;  // [batch, head, row, column]
  void* terms;         // [batch, head, row]

  FMHA_CONSTEXPR Extents head_major() const { return Extents::dense(extents.rows, heads, true); }
  FMHA_CONSTEXPR const int* used_of(i64 key_head) const {
    return used ? used + key_head * extents.rows : nullptr;
  }
  template <class Terms>
  FMHA_CONSTEXPR Terms* terms_of(int batch, int head) const {
    return static_cast<Terms*>(terms) + head_major().index(batch, 0, head);
  }
};

struct Int8Params {
  Int8Side queries, keys;
  ChannelStatistics* statistics;  // [batch, key head, channel]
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
