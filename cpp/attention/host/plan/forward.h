// Problem and device in, forward kernels out.
#pragma once

#include "attention/host/plan/schedule.h"
#include "attention/host/plan/split_kv.h"

namespace fmha {

// The scratch memory has the tile counter, the block mask, and then split-KV's partial results. A call can do
// without the last.
constexpr i64 kForwardBlockMaskOffset = 16;
Size forward_scratch_bytes(const AttentionProblem& problem, const Lengths& lengths);

struct ForwardPlan {
  Choice choice;
  ScheduledKernel scheduled;
  std::optional<SplitKvPlan> split_kv;
  i64 split_kv_offset;

  std::vector<KernelPlan> kernels() const;
};

// For the forward and tangent kernels, with their block mask.
ScheduledKernel schedule_query_tiles(const AttentionProblem& problem, TiledKernel tiled, int packed_heads,
                                     i64 bytes_per_key, const Device& device, const Choice& choice);

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
