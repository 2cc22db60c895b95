#include "attention/host/forward.h"

#include "attention/host/sm90.h"
#include "attention/host/warp.h"

namespace fmha {

namespace {

i64 key_split_offset(const AttentionProblem& problem) { return kForwardSurveyOffset + survey_bytes(problem); }

}  // namespace

i64 forward_scratch_bytes(const AttentionProblem& problem) {
  check_supported(problem);
  return key_split_offset(problem) + key_split_bytes(problem);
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
  const i64 split_offset = key_split_offset(problem);
  std::optional<KeySplitPlan> split;
  if (is_warp) {
    split = plan_key_split(problem, tiled, scratch_bytes - split_offset, device, choice.target);
    tiled.config.set("splits_keys", split.has_value());
  }
  tiled.kernel.definitions = problem.extras.mods.definitions(problem.forward_features().mods);

  const int packed_heads = is_warp ? problem.packed_heads() : 1;
  const TileGrid grid{.tiles = ceil_div(problem.queries, tiled.held_rows),
                      .heads = int(problem.query_heads / packed_heads),
                      .batches = int(problem.batches),
                      .longest = longest_tile(problem, false),
                      .sharing_heads = problem.group() / packed_heads,
                      .walked_bytes = problem.keys * problem.key_and_value_bytes()};
  ForwardPlan plan{choice.family, schedule_kernel(tiled, grid, device, choice.target), split, split_offset};
  if (split)
    plan.scheduled.kernel.blocks =
        KeySplit::most_parts(split->slots, grid.batches) * grid.heads * tiled.slices;
  plan.scheduled.survey = plan_survey(problem, false, tiled.held_rows, packed_heads, choice.target);
  return plan;
}

}  // namespace fmha
