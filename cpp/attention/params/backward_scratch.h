// The layout of the backward pass's scratch memory.
#pragma once

#include "base/swizzle.h"
#include "base/vector.h"

namespace fmha {

// Two floats for each query: its LSE in base 2, and delta = sum(dO * O) - dLSE. Within 16 queries, the four
// whose columns one lane holds are adjacent, so that one 16-byte load gets them.
namespace lse_delta {

enum Kind { kLse, kDelta };
constexpr int kPerQuery = 2, kBytesPerQuery = 4 * kPerQuery;

FMHA_CONSTEXPR int offset(Kind kind, int query) {
  return query / 16 * 32 + kind * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

// The same two as terms that an MMA adds to a row of Q K^T and of dP: -LSE / scale, and -delta. Each is a sum
// of three bfloat16 values, with a zero after them. All are finite, since an MMA multiplies the others by
// zero.
struct alignas(16) Addends {
  Vector<u32, 2> of[kPerQuery];
};

}  // namespace lse_delta

// One head's float32 accumulator of dQ. It is transposed and in register order, so that a warp adds its 16
// dims x `chunk_queries` queries with one contiguous reduction.
struct DqAccumLayout {
  static constexpr int kWriters = 2;  // Of a tile, if they count it.

  int chunk_queries, dims;
  int run;  // How many of its floats a lane adds at once: 4, or 1 where there is no wider atomic addition.
  // Nothing zeroes it. Each piece, a slab of a chunk, has a semaphore that is zero until a tile has stored
  // there.
  bool has_semaphores;
  bool counts_tiles;  // As in `finished_tiles_of`.
  FMHA_FIELDS(DqAccumLayout, chunk_queries, dims, run, has_semaphores, counts_tiles);

  FMHA_CONSTEXPR int piece(int chunk, int slab) const { return chunk * swizzle::slabs(dims) + slab; }

  // Where a lane's float i of 4 is, among the 128 that `offset` finds.
  FMHA_CONSTEXPR int position(int lane, int i) const { return (i / run * kWarpSize + lane) * run + i % run; }

  // Where the 128 floats for 8 queries of a chunk and 16 dims start.
  FMHA_CONSTEXPR i64 offset(int chunk, int query, int dim) const {
    return (i64(chunk) * dims + dim) * chunk_queries + query * 16;
  }
};

struct BackwardScratch {
  // Zero when the first kernel starts.
  struct Header {
    u32 tile_counters[4];  // One for each pass.
    u32 has_large_scores;  // Or an LSE or a delta that cannot be an addend.
    u32 has_flagged_head;
    u32 padding[58];  // Aligns what follows to 256 bytes.
  };

  static constexpr int kQueriesPerSemaphore = 16;

  Header* header;
  u32* all_semaphores;  // Zero at first too.
  float* all_lse_delta;
  lse_delta::Addends* all_addends;  // Null if no pass takes them.
  float* all_dq_accum;
  int heads, padded_queries;

  FMHA_CONSTEXPR float* lse_delta_of(int batch, int head) const {
    return all_lse_delta + first_query(batch, head) * lse_delta::kPerQuery;
  }
  FMHA_CONSTEXPR lse_delta::Addends* addends_of(int batch, int head) const {
    return all_addends + first_query(batch, head);
  }
  FMHA_CONSTEXPR u32* semaphores_of(int batch, int head) const {
    return all_semaphores + first_query(batch, head) / kQueriesPerSemaphore;
  }
  // How many writers have finished a tile of the GQA group that starts with this head. A piece has more than
  // 16 queries, so a head's last semaphore is free for this.
  FMHA_CONSTEXPR u32* finished_tiles_of(int batch, int head) const {
    return semaphores_of(batch, head + 1) - 1;
  }
  FMHA_CONSTEXPR float* dq_accum_of(int batch, int head, int dims) const {
    return all_dq_accum + first_query(batch, head) * dims;
  }

 private:
  FMHA_CONSTEXPR i64 first_query(int batch, int head) const {
    return i64(batch * heads + head) * padded_queries;
  }
};

}  // namespace fmha
