// Problem and device in, forward kernels out.
#pragma once

#include "attention/host/plan/forward/int8_scores.h"
#include "attention/host/plan/forward/tile_list.h"
#include "attention/host/plan/schedule.h"

namespace fmha {

// The scratch memory has the tile counter, the block mask, Q and K in int8, and then what split-KV or the
// tile list needs. Most calls can do without the last, and so many `sharers` of a GPU have one allowance for
// it.
constexpr i64 kForwardBlockMaskOffset = 16;
i64 int8_scores_offset(const AttentionProblem& problem);
Size forward_scratch_bytes(const AttentionProblem& problem, const Lengths& lengths, int sharers);

struct ForwardPlan {
  Choice choice;
  ScheduledKernel scheduled;
  i64 split_kv_offset;
  std::optional<SplitKvPlan> split_kv;  // At most one of these two.
  std::optional<TileListPlan> list;
  std::optional<Int8ScoresPlan> int8;

  const ReducePlan* reduce() const;
  std::vector<KernelPlan> kernels() const;
};

// For the forward and tangent kernels, with their block mask.
ScheduledKernel schedule_query_tiles(const AttentionProblem& problem, TiledKernel tiled, i64 bytes_per_key,
                                     const Device& device, const Choice& choice);

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
