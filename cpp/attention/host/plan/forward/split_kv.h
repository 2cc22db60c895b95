// Plans split-KV: the reduction and, for a short problem with no tile list, how many splits.
#pragma once

#include "attention/host/plan/family.h"
#include "attention/params/split_kv_reduce.h"

namespace fmha {

constexpr int kMostMultiprocessors = 192;
constexpr i64 kMostSplitBytes = 32 << 20;

i64 partial_row_bytes(const AttentionProblem& problem);
// How many of a forward kernel's tiles a device runs at once.
int tiles_at_once(const TiledKernel& tiled, const Device& device, const Target& target);

// The partial results and their reduction. Their memory has the totals, and then the outputs.
struct ReducePlan {
  KernelPlan kernel;
  int queries, column_lanes;  // As in SplitKvReduceParams.
  i64 totals_offset, outputs_offset;

  Partials in(char* memory) const;
};

// For up to `queries` queries, of about `splits` splits each. Their `rows` partial rows lie at `offset`.
ReducePlan plan_reduce(const AttentionProblem& problem, Tiles tiles, i64 queries, int splits, i64 rows,
                       i64 offset, const Target& target);

// The memory starts with the span of each batch's partial results.
struct SplitKvPlan {
  int partials, fewest_blocks;
  ReducePlan reduce;
};

// Enough to fill any device, up to a limit. With less there are fewer splits.
Size split_kv_bytes(const AttentionProblem& problem, const Lengths& lengths);

// `tiled` is the forward kernel. Empty if splitting would gain nothing.
std::optional<SplitKvPlan> plan_split_kv(const AttentionProblem& problem, const TiledKernel& tiled, i64 bytes,
                                         const Device& device, const Target& target);

}  // namespace fmha
