#include "attention/host/plan/backward/passes.h"

#include <ranges>

namespace fmha {
namespace {

using Ways = std::vector<std::vector<Pass>>;

// Atomic additions for each score cost more than computing the scores again, but the pass makes some too.
// Its kernel takes only 16-bit operands.
bool has_bias_pass(const AttentionProblem& problem, const AttentionFamily& family) {
  return family.streams_both_sides && bytes_of(problem.dtype) == 2 && problem.shared_bias.examples >= 4 &&
         !problem.features.mods.score;
}

// The ways to share the three gradients out among passes, by their number of GEMMs: five, six, seven, eight.
Ways backward_ways(const AttentionProblem& problem, const AttentionFamily& family) {
  const bool in_splits = problem.dkv_splits > 1;
  const bool head_by_head = problem.group() > 1 && (problem.windowed() || problem.features.has_block_mask());
  const auto giving = [&](std::string_view gradients) {
    const auto has = [&](char name) { return gradients.find(name) != gradients.npos; };
    return Pass{.query_gradient = has('q'),
                .key_gradient = has('k'),
                .value_gradient = has('v'),
                .in_splits = in_splits && gradients != "q",
                .head_by_head = head_by_head && gradients != "q",
                .in_order = problem.reproducible && has('q') && has('k')};
  };
  Ways ways;
  const bool can_order = family.orders_dq && !in_splits;
  if (may_accumulate_dq(problem, problem.lengths()) && (can_order || !problem.reproducible))
    ways = {{giving("qkv")}, {giving("qk"), giving("v")}};
  ways.push_back({giving("q"), giving("kv")});
  ways.push_back({giving("q"), giving("k"), giving("v")});
  if (problem.is_wide() && family.streams_both_sides) {
    ways = {{giving("q"), giving("kv"), giving("q")}};
    ways[0][0].stores_scores = ways[0][1].loads_scores = ways[0][2].loads_scores = true;
  }
  for (std::vector<Pass>& way : ways) {
    if (has_bias_pass(problem, family)) {
      for (Pass& pass : way) pass.omits_bias = true;
      way.insert(way.begin(), {.sums_bias = true});
    }
    if (problem.features.key_flags) way.insert(way.begin(), Pass{});
  }
  return ways;
}

std::vector<std::pair<Pass, TiledKernel>> first_that_fits(const Ways& ways, const AttentionProblem& problem,
                                                          const Choice& choice) {
  for (const std::vector<Pass>& way : ways) {
    std::vector<std::pair<Pass, TiledKernel>> passes;
    for (const Pass pass : way) {
      if (const auto tiled = family_of(choice).backward(problem, choice, pass))
        passes.emplace_back(pass, *tiled);
    }
    if (passes.size() == way.size()) return passes;
  }
  throw std::invalid_argument("no backward kernel fits this GPU's shared memory");
}

// Tells the passes apart in a profile.
std::string gradient_names(Pass pass) {
  if (pass.gives_shift_gradient()) return "_shift";
  if (pass.sums_bias || pass.stores_scores) return pass.sums_bias ? "_dbias" : "_scores";
  return std::string(pass.query_gradient ? "_dq" : "") + (pass.key_gradient ? "_dk" : "") +
         (pass.value_gradient ? "_dv" : "");
}

TileGrid tile_grid(const AttentionProblem& problem, Pass pass, int stationary_rows) {
  const i64 row_bytes = problem.key_and_value_bytes() + pass.accumulates_dq() * problem.head_dim * 4;
  if (pass.kv_stationary()) {
    // Tiles that add to dQ in order wait for the tile before. Scheduled as uneven, several heads' tiles
    // alternate, so each starts well after that one. Short tiles start more often, and need more heads.
    const TileGrid::Longest longest = longest_tile(problem, true);
    const int alternating = longest == TileGrid::Longest::kAllEqual ? 2 : 8;
    return {.tiles = ceil_div(problem.keys, stationary_rows),
            .heads = int(problem.key_heads * problem.dkv_splits),
            .batches = int(problem.batches),
            .longest = pass.in_order ? TileGrid::Longest::kFirst : longest,
            .sharing_heads = problem.dkv_splits,
            .streamed_bytes = problem.queries * problem.group() * row_bytes,
            .fewest_in_section = pass.in_order ? alternating : 1,
            .tiles_wait = pass.in_order};
  }
  return {.tiles = ceil_div(problem.queries, stationary_rows),
          .heads = int(problem.query_heads),
          .batches = int(problem.batches),
          .longest = longest_tile(problem, false),
          .sharing_heads = problem.group(),
          .streamed_bytes = problem.keys * row_bytes};
}

// Into how many thread blocks to split the examples that share a bias. Each block also takes about as long as
// four examples to start and to add its sum.
int bias_pass_splits(i64 tiles, int examples, const Device& device) {
  const auto time = [&](int splits) {
    return (tiles * splits + device.multiprocessors - 1) / device.multiprocessors *
           (ceil_div(examples, splits) + 4);
  };
  return std::ranges::min(std::views::iota(1, least(examples, device.multiprocessors) + 1), {}, time);
}

// The postprocess kernel is bound by memory, so a few multiprocessors can do its work while the others run
// the last pass. It takes about as long as a quarter of one visit to each block. With many visits, the pass's
// ragged end hides it anyway.
int blocks_beside_finish(const AttentionProblem& problem, const ScheduledKernel& scheduled) {
  const Schedule& schedule = scheduled.schedule;
  const int all = scheduled.kernel.blocks,
            visits = ceil_div(problem.typical_keys(), scheduled.stationary_rows);
  // The heads of a section all end together, and those of the closing one too late.
  const bool overlaps = visits <= 16 && schedule.heads * schedule.batches >= 3 * schedule.closing_section;
  const int fewer = all - (overlaps ? all / (4 * visits + 2) : 0);
  if (scheduled.uses_tile_counter) return fewer;
  const int waves = greatest(ceil_div(schedule.size(), all), schedule.size() / fewer);
  return ceil_div(schedule.size(), waves);
}

KernelPlan plan_prepare(const AttentionProblem& problem, const Choice& choice, int padded_queries,
                        int dq_accum_dims, bool addends) {
  const Sharing sharing = problem.features.sharing;
  const PrepareConfig config{
      .dtype = problem.dtype,
      .tf32 = problem.dtype == DType::kFloat32 && (choice.family != &kWarp || choice.atom == Atom::kTf32),
      .value_dim = int(problem.value_dim),
      .dq_accum_dims = dq_accum_dims,
      .sharing = sharing.operands ? sharing : Sharing{},
      .dropout = problem.features.dropout,
      .addends = addends};
  const i64 blocks = problem.batches * problem.query_heads * (padded_queries / PrepareConfig::kQueries);
  return instantiate({"attention_backward_prepare", "attention/auxiliary/backward_prepare.h",
                      "BackwardPrepare", source_of(config)},
                     choice.target, blocks, PrepareConfig::kThreads, 0, {.start = Start::kEarly});
}

KernelPlan plan_finish(const AttentionProblem& problem, DqAccumLayout dq_accum, const Target& target) {
  const FinishConfig config{problem.dtype, int(problem.head_dim), dq_accum};
  const i64 warps = problem.batches * problem.query_heads * ceil_div(problem.queries, fragment::kWarpRows) *
                    swizzle::slabs(dq_accum.dims);
  constexpr int kWarps = FinishConfig::kThreads / kWarpSize;
  return instantiate({"attention_backward_finish", "attention/auxiliary/backward_finish.h", "BackwardFinish",
                      source_of(config)},
                     target, (warps + kWarps - 1) / kWarps, FinishConfig::kThreads, 0,
                     {.start = dq_accum.counts_tiles ? Start::kOverlapping : Start::kEarly});
}

BackwardPlan plan_passes(const AttentionProblem& problem, const Device& device, const Choice& choice,
                         const Ways& ways) {
  BackwardPlan plan{choice, backward_layout(problem, problem.lengths(), has_full_scratch(problem))};
  problem.require_scratch(plan.layout.bytes.value);
  int dq_accum_dims = 0;
  for (auto& [pass, tiled] : first_that_fits(ways, problem, choice)) {
    const bool by_keys = pass.kv_stationary();
    tiled.kernel.entry += gradient_names(pass);
    tiled.kernel.definitions = problem.mods.definitions(problem.backward_features(pass).mods);
    // Only a persistent kernel follows the ranks. Tiles of queries are shorter, and gain too little from
    // them.
    const auto block_mask = pass.loads_scores ? std::nullopt
                                              : plan_block_mask(problem, by_keys, tiled.stationary_rows,
                                                                by_keys ? problem.group() : 1,
                                                                by_keys && !tiled.slices, choice.target);
    TileGrid grid = tile_grid(problem, pass, tiled.stationary_rows);
    grid.ranked = block_mask && block_mask->rank_tiles;
    if (pass.loads_scores && by_keys) grid.tiles = plan.layout.chunk_keys.value / tiled.stationary_rows;
    if (pass.sums_bias) {
      grid.batches /= problem.shared_bias.examples;
      grid.batches *= bias_pass_splits(i64(grid.tiles) * tiled.slices * grid.heads * grid.batches,
                                       problem.shared_bias.examples, device);
    }
    ScheduledKernel scheduled = schedule_kernel(tiled, grid, device, choice);
    scheduled.block_mask = block_mask;
    if (tiled.dq_accum.counts_tiles) scheduled.kernel.blocks = blocks_beside_finish(problem, scheduled);
    plan.has_addends |= tiled.takes_addends;
    plan.passes.push_back({pass, scheduled});
    const int padded = round_up(problem.queries, by_keys ? tiled.block_rows : tiled.stationary_rows);
    plan.padded_queries = std::max(plan.padded_queries, round_up(padded, PrepareConfig::kQueries));
    if (pass.accumulates_dq()) {
      plan.finish = plan_finish(problem, tiled.dq_accum, choice.target);
      if (!tiled.dq_accum.has_semaphores) dq_accum_dims = tiled.dq_accum.dims;
    }
  }
  if (plan.padded_queries > most_padded_queries(problem.queries).value)
    throw std::logic_error("the tiles outgrow the scratch memory");
  plan.prepare = plan_prepare(problem, choice, plan.padded_queries, dq_accum_dims, plan.has_addends);
  return plan;
}

// Only a call with key flags is known to have all of a row's keys, which one in a ring has not, and a dLSE
// that no shift pass has corrected for the delta that O gives.
std::optional<BackwardPlan> plan_short_pass(const AttentionProblem& problem, const Device& device,
                                            const Choice& choice) {
  const AttentionFamily& family = family_of(choice);
  if (!family.short_backward || !problem.features.key_flags || problem.dkv_splits > 1) return std::nullopt;
  std::optional<TiledKernel> tiled = family.short_backward(problem, choice);
  if (!tiled) return std::nullopt;
  BackwardPlan plan{choice, backward_layout(problem, problem.lengths(), has_full_scratch(problem))};
  problem.require_scratch(plan.layout.bytes.value);
  const Pass pass{.query_gradient = true};
  tiled->kernel.definitions = problem.mods.definitions(problem.backward_features(pass).mods);

  // Fewer thread blocks make fewer atomic additions, but the last wave of them is ragged.
  constexpr int kWaves = 4;
  const int batches = problem.batches, heads = problem.key_heads;
  const int runs = greatest(kWaves * device.multiprocessors * tiled->resident / heads, 1);
  const int examples = tiled->takes_several_examples ? greatest(ceil_div(batches, runs), 2) : 1;
  const TileGrid grid{1, heads, ceil_div(batches, examples), TileGrid::Longest::kAllEqual};
  ScheduledKernel scheduled = schedule_kernel(*tiled, grid, device, choice);
  scheduled.block_mask = plan_block_mask(problem, false, tiled->stationary_rows, 1, false, choice.target);
  plan.passes.push_back({pass, scheduled});
  return plan;
}

}  // namespace

std::vector<KernelPlan> BackwardPlan::kernels() const {
  std::vector<KernelPlan> all;
  if (prepare) all.push_back(*prepare);
  for (const BackwardPass& pass : passes)
    std::ranges::copy(pass.scheduled.kernels(), std::back_inserter(all));
  if (finish) all.push_back(*finish);
  return all;
}

BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device) {
  if (!has_full_scratch(problem) && may_store_scores(problem, problem.lengths())) {
    AttentionProblem recomputing = problem;
    recomputing.forced = kWarp.name;
    return plan_backward(recomputing, device);
  }
  const Choice choice = dispatch(problem, device);
  if (const std::optional<BackwardPlan> plan = plan_short_pass(problem, device, choice)) return *plan;
  // A short float32 problem is bound by memory, and the two passes would read each operand twice.
  if (problem.dtype == DType::kFloat32 && choice.family != &kWarp && problem.forced.empty()) {
    AttentionProblem for_warps = problem;
    for_warps.forced = kWarp.name;
    if (const auto plan = plan_short_pass(for_warps, device, dispatch(for_warps, device))) return *plan;
  }
  return plan_passes(problem, device, choice, backward_ways(problem, family_of(choice)));
}

BackwardPlan plan_shift_gradient(const AttentionProblem& problem, const Device& device) {
  return plan_passes(problem, device, dispatch(problem, device), {{Pass{}}});
}

}  // namespace fmha
