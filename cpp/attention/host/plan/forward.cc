#include "attention/host/plan/forward.h"

namespace fmha {

Size forward_scratch_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  return kForwardBlockMaskOffset + block_mask_bytes(problem, lengths) + split_kv_bytes(problem, lengths);
}

std::vector<KernelPlan> ForwardPlan::kernels() const {
  std::vector<KernelPlan> all = scheduled.kernels();
  if (split_kv) all.push_back(split_kv->reduce);
  return all;
}

ScheduledKernel schedule_query_tiles(const AttentionProblem& problem, TiledKernel tiled, int packed_heads,
                                     i64 bytes_per_key, const Device& device, const Choice& choice) {
  tiled.kernel.definitions = problem.mods.definitions(problem.features.mods);
  const TileGrid grid{.tiles = ceil_div(problem.queries, tiled.stationary_rows) * tiled.scheduled_slices,
                      .heads = int(problem.query_heads / packed_heads),
                      .batches = int(problem.batches),
                      .longest = longest_tile(problem, false),
                      .sharing_heads = problem.group() / packed_heads,
                      .streamed_bytes = problem.keys * bytes_per_key};
  ScheduledKernel scheduled = schedule_kernel(tiled, grid, device, choice);
  scheduled.block_mask =
      plan_block_mask(problem, false, tiled.stationary_rows, packed_heads, false, choice.target);
  return scheduled;
}

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  const AttentionFamily& family = family_of(choice);
  const i64 split_kv_offset = kForwardBlockMaskOffset + block_mask_bytes(problem, problem.lengths()).value;
  problem.require_scratch(split_kv_offset);
  TiledKernel tiled = family.forward(problem, choice, false);
  std::optional<SplitKvPlan> split;
  if (family.decodes)
    split = plan_split_kv(problem, tiled, problem.scratch_bytes - split_kv_offset, device, choice.target);
  if (split) tiled = family.forward(problem, choice, true);
  ScheduledKernel scheduled =
      schedule_query_tiles(problem, tiled, family.decodes ? problem.packed_gqa_heads() : 1,
                           problem.key_and_value_bytes(), device, choice);
  if (split)
    scheduled.kernel.blocks =
        SplitKv::most_splits(split->partials, problem.batches) * scheduled.schedule.heads * tiled.slices;
  return {choice, scheduled, split, split_kv_offset};
}

}  // namespace fmha
