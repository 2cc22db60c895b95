#include "attention/host/plan/forward.h"

#include "attention/host/sm90.h"
#include "attention/host/warp.h"

namespace fmha {

namespace {

i64 split_kv_offset(const AttentionProblem& problem) {
  return kForwardBlockMaskOffset + block_mask_bytes(problem);
}

}  // namespace

i64 forward_scratch_bytes(const AttentionProblem& problem) {
  check_supported(problem);
  return split_kv_offset(problem) + split_kv_bytes(problem);
}

std::vector<KernelPlan> ForwardPlan::kernels() const {
  std::vector<KernelPlan> all = scheduled.kernels();
  if (split) all.push_back(split->merge);
  return all;
}

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  const bool is_warp = choice.family == Family::kWarp;
  TiledKernel tiled = is_warp ? warp_forward(problem, choice) : sm90_forward(problem, choice.target);
  const i64 scratch_bytes =
      problem.forward_scratch_bytes ? problem.forward_scratch_bytes : forward_scratch_bytes(problem);
  const i64 split_offset = split_kv_offset(problem);
  std::optional<SplitKvPlan> split;
  if (is_warp) {
    split = plan_split_kv(problem, tiled, scratch_bytes - split_offset, device, choice.target);
    tiled.config.set("split_kv", split.has_value());
  }
  tiled.kernel.definitions = problem.extras.mods.definitions(problem.forward_features().mods);

  const int packed_gqa_heads = is_warp ? problem.packed_gqa_heads() : 1;
  const TileGrid grid{.tiles = ceil_div(problem.queries, tiled.stationary_rows),
                      .heads = int(problem.query_heads / packed_gqa_heads),
                      .batches = int(problem.batches),
                      .longest = longest_tile(problem, false),
                      .sharing_heads = problem.group() / packed_gqa_heads,
                      .streamed_bytes = problem.keys * problem.key_and_value_bytes()};
  ForwardPlan plan{choice.family, schedule_kernel(tiled, grid, device, choice.target), split, split_offset};
  if (split)
    plan.scheduled.kernel.blocks =
        SplitKv::most_splits(split->slots, grid.batches) * grid.heads * tiled.slices;
  plan.scheduled.survey =
      plan_block_mask(problem, false, tiled.stationary_rows, packed_gqa_heads, choice.target);
  return plan;
}

}  // namespace fmha
