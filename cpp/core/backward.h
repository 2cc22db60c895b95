// What the host and the backward kernels agree on.
#pragma once

#include "core/backward_scratch.h"
#include "core/band.h"
#include "core/fragment.h"
#include "core/schedule.h"
#include "core/sm90_block.h"
#include "core/swizzle.h"
#include "core/tensor.h"

namespace fmha {

// One pass of the backward kernel; fixed when it is compiled.
//
// A pass holds a tile of keys and walks over the queries or, if it gives the queries' gradient alone, the
// reverse. Each side has a "score" operand (key, query) and a "value" operand (value, output gradient).
struct BackwardConfig {
  static constexpr int kConsumers = 2;
  static constexpr int kHeldRows = kConsumers * fragment::kWarpgroupRows;

  DType dtype;
  int head_dim, value_dim;
  bool query_gradient, key_gradient, value_gradient;
  bool in_parts;  // Several blocks share a tile's walk, and each writes its part of the sum as float32.
  int block_rows;
  int held_score_stages, walked_score_stages, walked_value_stages;

  FMHA_CONSTEXPR bool holds_keys() const { return key_gradient || value_gradient; }
  FMHA_CONSTEXPR bool needs_score_gradient() const { return query_gradient || key_gradient; }
  FMHA_CONSTEXPR bool gives_held_score_gradient() const { return key_gradient || !holds_keys(); }
  // Whether each step adds its share of the queries' gradient to float32 sums in global memory.
  FMHA_CONSTEXPR bool sums_queries() const { return query_gradient && holds_keys(); }

  // The consumers split that share by slabs of the head dim or, if there is only one, by queries.
  FMHA_CONSTEXPR QuerySumLayout query_sums() const {
    const int slabs = swizzle::slabs(head_dim);
    return {.chunk_queries = block_rows * slabs / kConsumers, .dims = slabs * swizzle::kSlabColumns};
  }

  FMHA_CONSTEXPR int shared_bytes() const {
    int bytes = held_score_stages * swizzle::tile_bytes(kHeldRows, head_dim) +
                walked_score_stages * swizzle::tile_bytes(block_rows, head_dim) +
                walked_value_stages * swizzle::tile_bytes(block_rows, value_dim) +
                walked_score_stages * block_rows * statistics::kBytesPerQuery + sm90::kControlBytes;
    if (needs_score_gradient()) bytes += swizzle::tile_bytes(kHeldRows, value_dim);
    if (sums_queries()) {
      bytes += 2 * swizzle::tile_bytes(block_rows, kHeldRows) + block_rows * query_sums().dims * 4;
    }
    return round_up(bytes, swizzle::kPeriodBytes);
  }
};

struct BackwardParams {
  TensorMap held_score, held_value, walked_score, walked_value;
  void* held_score_gradient;
  void* value_gradient;
  BackwardScratch scratch;
  u32* tickets;       // A counter that starts at zero, or null to deal the tiles out in rotation.
  Schedule schedule;  // Its heads are the held side's, times `parts`.
  Band band;          // Its rows are the held side's.
  int group;          // Query heads for each key head.
  int parts;
  float scale;
};

// The kernel before the passes: it fills the statistics and clears the counters and the sums.
struct PrepareConfig {
  static constexpr int kThreads = 256, kQueries = 32;

  DType dtype;
  int value_dim;
  int sum_dims;  // Zero when no pass sums the queries' gradient.
};

struct PrepareParams {
  const u16 *output, *output_gradient;
  const float* residual;
  const float* residual_gradient;  // Null for zeros.
  BackwardScratch scratch;
  int queries;
};

// The kernel after a pass that sums the queries' gradient: it scales and rounds the sums.
struct FinishConfig {
  static constexpr int kThreads = 128;

  DType dtype;
  int head_dim;
  QuerySumLayout sums;
};

struct FinishParams {
  u16* query_gradient;
  BackwardScratch scratch;
  int queries, batches;
  float scale;
};

}  // namespace fmha
