#include "attention/host/plan/forward.h"

namespace fmha {

Size forward_scratch_bytes(const AttentionProblem& problem, const Lengths& lengths, int sharers) {
  const Size listed = tile_list_bytes(problem, lengths, sharers);
  Size unlisted = problem.features.flat ? 0 : split_kv_bytes(problem, lengths);
  if (sharers > 1) unlisted = least(unlisted, kMostSplitBytes / sharers);
  const Size splits = !unlisted.may_exceed(0) ? listed
                      : listed.may_exceed(0)  ? greatest(listed, unlisted)
                                              : unlisted;
  return kForwardBlockMaskOffset + block_mask_bytes(problem, lengths) + int8_scores_bytes(problem, lengths) +
         splits;
}

const ReducePlan* ForwardPlan::reduce() const {
  return split_kv ? &split_kv->reduce : list && list->reduce ? &*list->reduce : nullptr;
}

std::vector<KernelPlan> ForwardPlan::kernels() const {
  std::vector<KernelPlan> all = scheduled.kernels();
  if (int8) all.insert(all.begin(), {int8->statistics, int8->rounding});
  if (list) all.insert(all.end() - 1, list->kernel);
  if (reduce()) all.push_back(reduce()->kernel);
  return all;
}

ScheduledKernel schedule_query_tiles(const AttentionProblem& problem, TiledKernel tiled, i64 bytes_per_key,
                                     const Device& device, const Choice& choice) {
  const int packed_heads = tiled.packed_gqa_heads;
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

namespace {

// Of its schedule, only the heads count.
ScheduledKernel schedule_listed_tiles(const AttentionProblem& problem, TiledKernel tiled,
                                      const TileListPlan& list, const Device& device, const Target& target) {
  tiled.kernel.definitions = problem.mods.definitions(problem.features.mods);
  const i64 tiles = i64(list.limits.tiles) * tiled.scheduled_slices;
  const i64 blocks = tiled.slices ? tiles * tiled.slices : std::min<i64>(tiles, device.multiprocessors);
  return {instantiate(tiled.kernel, target, blocks, tiled.threads, tiled.shared_bytes,
                      {.start = tiled.waits_for_list ? Start::kOverlapping : Start::kEarly}),
          tiled.stationary_rows,
          tiled.block_rows,
          {.heads = int(problem.query_heads / tiled.packed_gqa_heads)},
          false,
          plan_mask_bits(problem, target)};
}

ForwardPlan plan_tiles(const AttentionProblem& problem, const Choice& choice, const Device& device) {
  const AttentionFamily& family = family_of(choice);
  const i64 offset = int8_scores_offset(problem) + int8_scores_bytes(problem, problem.lengths()).value;
  problem.require_scratch(offset);
  const i64 bytes = problem.scratch_bytes - offset;

  const bool needs_list = needs_tile_list(problem, family);
  if (needs_list || gains_by_tile_list(problem, family, device.multiprocessors)) {
    const TiledKernel tiled = family.forward(problem, choice, Tiles::kListed);
    if (const auto list = plan_tile_list(problem, tiled, bytes, device, choice.target))
      return {choice, schedule_listed_tiles(problem, tiled, *list, device, choice.target), offset, {}, list};
    require(!needs_list, "the call has too little scratch memory for its tile list");
  }

  TiledKernel tiled = family.forward(problem, choice, Tiles::kScheduled);
  std::optional<SplitKvPlan> split;
  if (family.decodes) split = plan_split_kv(problem, tiled, bytes, device, choice.target);
  if (split) tiled = family.forward(problem, choice, Tiles::kSplitByBlocks);
  ScheduledKernel scheduled =
      schedule_query_tiles(problem, tiled, problem.key_and_value_bytes(), device, choice);
  if (split)
    scheduled.kernel.blocks =
        SplitKv::most_splits(split->partials, problem.batches) * scheduled.schedule.heads * tiled.slices;
  return {choice, scheduled, offset, split};
}

}  // namespace

i64 int8_scores_offset(const AttentionProblem& problem) {
  return kForwardBlockMaskOffset + block_mask_bytes(problem, problem.lengths()).value;
}

ForwardPlan plan_forward(const AttentionProblem& asked, const Device& device) {
  AttentionProblem problem = asked;
  Choice choice = dispatch(problem, device);
  if (problem.eight_bit) {
    const std::string obstacle = family_of(choice).has_int8_scores
                                     ? obstacle_to_int8_scores(problem)
                                     : std::string("the ") + choice.family->name + " family has no 8-bit MMA";
    problem.eight_bit = obstacle.empty();
    choice.reason += problem.eight_bit ? "; Q K^T is in int8" : "; nothing is in 8 bits, because " + obstacle;
  }
  ForwardPlan plan = plan_tiles(problem, choice, device);
  if (problem.eight_bit) plan.int8 = plan_int8_scores(problem, choice.target);
  return plan;
}

}  // namespace fmha
