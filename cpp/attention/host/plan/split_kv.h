// Whether to split a short problem's keys, in how many parts, and the memory for their results.
#pragma once

#include <optional>

#include "attention/host/plan/problem.h"
#include "attention/params/split_kv.h"
#include "base/device.h"

namespace fmha {

// The memory has the slots that each batch used, then the totals, and then the outputs.
struct SplitKvPlan {
  int slots, fewest_blocks;
  i64 totals_offset, outputs_offset;
  KernelPlan merge;
  int column_lanes;  // As in SplitKvReduceParams.

  SplitKv in(char* memory) const;
};

// Enough to fill any device, up to the limit. With less there are fewer parts.
constexpr i64 kMostSplitBytes = 32 << 20;
i64 split_kv_bytes(const AttentionProblem& problem);

// `tiled` is the warp family's forward kernel. Nothing, if a split would gain nothing.
std::optional<SplitKvPlan> plan_split_kv(const AttentionProblem& problem, const TiledKernel& tiled, i64 bytes,
                                         const Device& device, const Target& target);

}  // namespace fmha
