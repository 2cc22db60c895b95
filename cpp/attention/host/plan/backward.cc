#include "attention/host/plan/backward.h"

#include <algorithm>

#include "attention/host/sm90.h"
#include "attention/host/warp.h"
#include "base/swizzle.h"

namespace fmha {
namespace {

// Few key tiles with long walks (MQA, or few keys and many queries) would leave most of the GPU idle.
int choose_parts(const AttentionProblem& problem) {
  constexpr i64 kEnoughBlocks = 256, kFewestQueriesInPart = 1024;
  const i64 slices = ceil_div(std::max(problem.head_dim, problem.value_dim), 256);
  const i64 blocks = problem.batches * problem.key_heads * ceil_div(problem.keys, kMostBackwardRows) * slices;
  const i64 wanted = (kEnoughBlocks + blocks - 1) / blocks;
  return int(std::clamp<i64>(problem.queries * problem.group() / kFewestQueriesInPart, 1, wanted));
}

// Summing the queries' gradient saves two products of seven, but its float32 sums
// cost more than those products when there are few keys or queries. Wider heads leave it no registers.
bool may_accumulate_dq(const AttentionProblem& problem) {
  return !(problem.reproducible && problem.features().has_block_mask()) &&

         std::min(problem.queries, problem.keys) > 256 && problem.dtype != DType::kFloat32 &&
         std::max(problem.head_dim, problem.value_dim) <= 256;
}

// Blocks are multiples of 16 rows, so the last one starts at such a multiple below the end.
int most_padded_queries(const AttentionProblem& problem) {
  return round_up(round_up(problem.queries, 16) - 16 + kMostBackwardRows, PrepareConfig::kQueries);
}

// Tells the passes apart in a profile.
std::string gradient_names(Pass pass) {
  if (pass.gives_shift_gradient()) return "_shift";
  return std::string(pass.query_gradient ? "_dq" : "") + (pass.key_gradient ? "_dk" : "") +
         (pass.value_gradient ? "_dv" : "");
}

TileGrid tile_grid(const AttentionProblem& problem, Pass pass, int stationary_rows, int splits) {
  const i64 row_bytes = problem.key_and_value_bytes() + pass.accumulates_dq() * problem.head_dim * 4;
  if (pass.kv_stationary()) {
    // Taken as uneven, tiles of several heads alternate, and each starts well after the one that it follows.
    // Short tiles are drawn more often, so it takes more heads to keep them a turn apart.
    const TileGrid::Longest longest = longest_tile(problem, true);
    const int alternating = longest == TileGrid::Longest::kAllEqual ? 2 : 8;
    return {.tiles = ceil_div(problem.keys, stationary_rows),
            .heads = int(problem.key_heads * splits),
            .batches = int(problem.batches),
            .longest = pass.in_order ? TileGrid::Longest::kFirst : longest,
            .sharing_heads = splits,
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

KernelPlan plan_prepare(const AttentionProblem& problem, const Choice& choice, int padded_queries,
                        int dq_accum_dims) {
  const KernelClass kernel{"attention_backward_prepare", "attention/auxiliary/backward_prepare.h",
                           "BackwardPrepare"};
  ConfigText config = ConfigText("PrepareConfig")
                          .set("dtype", problem.dtype)
                          .set("tf32", choice.family == Family::kWarp && choice.atom == Atom::kTf32)
                          .set("value_dim", int(problem.value_dim))
                          .set("dq_accum_dims", dq_accum_dims)
                          .set("sharing", problem.shares_operands ? problem.features().sharing : Sharing{});
  if (problem.extras.dropout) config.set("dropout", true);
  const i64 blocks = problem.batches * problem.query_heads * (padded_queries / PrepareConfig::kQueries);
  return instantiate(kernel, config, choice.target, blocks, PrepareConfig::kThreads, 0);
}

KernelPlan plan_finish(const AttentionProblem& problem, DqAccumLayout sums, const Target& target) {
  const KernelClass kernel{"attention_backward_finish", "attention/auxiliary/backward_finish.h",
                           "BackwardFinish"};
  const ConfigText layout = ConfigText("DqAccumLayout")
                                .set("chunk_queries", sums.chunk_queries)
                                .set("dims", sums.dims)
                                .set("run", sums.run);
  const ConfigText config = ConfigText("FinishConfig")
                                .set("dtype", problem.dtype)
                                .set("head_dim", int(problem.head_dim))
                                .set("sums", layout);
  const i64 warps = problem.batches * problem.query_heads * ceil_div(problem.queries, fragment::kWarpRows) *
                    swizzle::slabs(sums.dims);
  constexpr int kWarps = FinishConfig::kThreads / kWarpSize;
  return instantiate(kernel, config, target, (warps + kWarps - 1) / kWarps, FinishConfig::kThreads, 0);
}

BackwardPlan plan_passes(const AttentionProblem& problem, const Device& device, const Ways& ways) {
  const Choice choice = dispatch(problem, device);
  BackwardPlan plan{choice.family, backward_buffers(problem), 0, {}, {}, {}};
  int dq_accum_dims = 0;
  for (auto& [pass, sums, tiled] : first_that_fits(ways, [&](Pass pass) {
         return choice.family == Family::kSm90 ? sm90_backward(problem, pass, choice.target)
                                               : warp_backward(problem, pass, choice);
       })) {
    tiled.kernel.entry += gradient_names(pass);
    tiled.kernel.definitions = problem.extras.mods.definitions(problem.backward_features(pass).mods);
    const TileGrid grid = tile_grid(problem, pass, tiled.stationary_rows, plan.buffers.splits);
    plan.passes.push_back({pass, schedule_kernel(tiled, grid, device, choice.target)});
    plan.passes.back().scheduled.survey =
        plan_block_mask(problem, pass.kv_stationary(), tiled.stationary_rows,
                        pass.kv_stationary() ? problem.group() : 1, choice.target);
    const int padded =
        round_up(problem.queries, pass.kv_stationary() ? tiled.block_rows : tiled.stationary_rows);
    plan.padded_queries = std::max(plan.padded_queries, round_up(padded, PrepareConfig::kQueries));
    if (pass.accumulates_dq())
      plan.finish = plan_finish(problem, sums, choice.target), dq_accum_dims = sums.dims;
  }
  if (plan.padded_queries > most_padded_queries(problem))
    throw std::logic_error("the tiles outgrow the scratch memory");
  plan.prepare = plan_prepare(problem, choice, plan.padded_queries, dq_accum_dims);
  return plan;
}

}  // namespace

std::vector<KernelPlan> BackwardPlan::kernels() const {
  std::vector<KernelPlan> all{prepare};
  for (const BackwardPass& pass : passes)
    std::ranges::copy(pass.scheduled.kernels(), std::back_inserter(all));
  if (finish) all.push_back(*finish);
  return all;
}

BackwardBuffers backward_buffers(const AttentionProblem& problem) {
  check_supported(problem);
  const i64 rows = problem.batches * problem.query_heads * most_padded_queries(problem);
  const i64 turns = problem.reproducible ? rows / BackwardScratch::kQueriesPerSemaphore : 0;
  const i64 statistics_offset = sizeof(BackwardScratch::Header) + (turns * sizeof(u32) + 255) / 256 * 256;
  const i64 dq_accum_offset = statistics_offset + rows * statistics::kBytesPerQuery;
  const i64 dq_accum_dims =
      may_accumulate_dq(problem) ? round_up(problem.head_dim, swizzle::kSlabColumns) : 0;
  const i64 block_mask_offset = dq_accum_offset + rows * dq_accum_dims * 4;
  return {problem.splits ? problem.splits : choose_parts(problem), statistics_offset, dq_accum_offset,
          block_mask_offset, block_mask_offset + block_mask_bytes(problem)};
}

BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device) {
  const bool in_splits = backward_buffers(problem).splits > 1;
  // Tiles can wait for their turn only if they start in order, as whole tiles of a persistent kernel do.
  const bool can_order = dispatch(problem, device).family == Family::kSm90 && !in_splits;
  const PassOptions options{
      may_accumulate_dq(problem) && (can_order || !problem.reproducible), in_splits,
      problem.group() > 1 && (problem.windowed() || problem.features().has_block_mask()),
      problem.reproducible};
  Ways ways = options.ways();
  if (problem.extras.key_flags) {
    for (std::vector<Pass>& way : ways) way.insert(way.begin(), Pass{});
  }
  return plan_passes(problem, device, ways);
}

BackwardPlan plan_shift_gradient(const AttentionProblem& problem, const Device& device) {
  return plan_passes(problem, device, {{Pass{}}});
}

}  // namespace fmha
