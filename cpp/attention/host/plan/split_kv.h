// Plans split-KV for a short problem: how many splits, and the memory for their partial results.
#pragma once

#include "attention/host/plan/family.h"
#include "attention/params/split_kv.h"

namespace fmha {

// The memory has the span of each batch's partial results, then the totals, and then the outputs.
struct SplitKvPlan {
  int partials, fewest_blocks;
  i64 totals_offset, outputs_offset;
  KernelPlan reduce;
  int column_lanes;  // As in SplitKvReduceParams.

  SplitKv in(char* memory) const;
};

// Enough to fill any device, up to a limit. With less there are fewer splits.
Size split_kv_bytes(const AttentionProblem& problem, const Lengths& lengths);

// `tiled` is the forward kernel. Empty if splitting would gain nothing.
std::optional<SplitKvPlan> plan_split_kv(const AttentionProblem& problem, const TiledKernel& tiled, i64 bytes,
                                         const Device& device, const Target& target);

}  // namespace fmha
