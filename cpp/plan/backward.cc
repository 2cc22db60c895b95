#include "plan/backward.h"

#include <algorithm>

namespace fmha {
namespace {

constexpr int kHeldRows = BackwardConfig::kHeldRows;

// Few key tiles with long walks (MQA, or few keys and many queries) would leave most of the GPU idle.
int choose_parts(const AttentionProblem& problem) {
  constexpr i64 kEnoughTiles = 256, kFewestQueriesInPart = 1024;
  const i64 tiles = problem.batches * problem.key_heads * ceil_div(problem.keys, kHeldRows);
  const i64 wanted = (kEnoughTiles + tiles - 1) / tiles;
  return int(std::clamp<i64>(problem.queries * problem.group() / kFewestQueriesInPart, 1, wanted));
}

std::vector<BackwardConfig> choose_passes(const AttentionProblem& problem, int parts) {
  const bool wide = problem.head_dim > 128;
  const auto pass = [&](bool query, bool key, bool value) {
    BackwardConfig config{.dtype = problem.dtype,
                          .head_dim = int(problem.head_dim),
                          .value_dim = int(problem.value_dim),
                          .query_gradient = query,
                          .key_gradient = key,
                          .value_gradient = value,
                          .in_parts = (key || value) && parts > 1,
                          .block_rows = problem.head_dim <= 64 ? 128 : 64,
                          .held_score_stages = wide ? 1 : 2,
                          .walked_score_stages = 2,
                          .walked_value_stages = 2};
    if (!query && config.block_rows == 128) config.block_rows = 112;  // 128 would spill.
    if (wide && config.needs_score_gradient()) config.walked_value_stages = 1;
    if (wide && !config.needs_score_gradient()) config.block_rows = 80;
    return config;
  };
  // A wide head's gradient fills the registers on its own.
  if (wide) return {pass(true, false, false), pass(false, true, false), pass(false, false, true)};
  // Summing the queries' gradient saves two products of seven, but adds in no fixed order, and its float32
  // sums cost more than those products when there are few keys or queries.
  if (problem.reproducible || std::min(problem.queries, problem.keys) <= 256) {
    return {pass(true, false, false), pass(false, true, true)};
  }
  return {pass(true, true, true)};
}

int sum_dims(const std::vector<BackwardConfig>& passes) {
  return passes.front().sums_queries() ? passes.front().query_sums().dims : 0;
}

ConfigText text(const BackwardConfig& config) {
  return ConfigText("BackwardConfig")
      .set("dtype", config.dtype)
      .set("head_dim", config.head_dim)
      .set("value_dim", config.value_dim)
      .set("query_gradient", config.query_gradient)
      .set("key_gradient", config.key_gradient)
      .set("value_gradient", config.value_gradient)
      .set("in_parts", config.in_parts)
      .set("block_rows", config.block_rows)
      .set("held_score_stages", config.held_score_stages)
      .set("walked_score_stages", config.walked_score_stages)
      .set("walked_value_stages", config.walked_value_stages);
}

TileGrid tile_grid(const AttentionProblem& problem, const BackwardConfig& config, int parts) {
  using Longest = TileGrid::Longest;
  const i64 row_bytes =
      (problem.head_dim + problem.value_dim) * 2 + config.sums_queries() * problem.head_dim * 4;
  if (config.holds_keys()) {
    return {.tiles = ceil_div(problem.keys, kHeldRows),
            .heads = int(problem.key_heads * parts),
            .batches = int(problem.batches),
            .longest = problem.causal ? Longest::kFirst : Longest::kAllEqual,
            .sharing_heads = parts,
            .walked_bytes = problem.queries * problem.group() * row_bytes};
  }
  return {.tiles = ceil_div(problem.queries, kHeldRows),
          .heads = int(problem.query_heads),
          .batches = int(problem.batches),
          .longest = problem.causal ? Longest::kLast : Longest::kAllEqual,
          .sharing_heads = problem.group(),
          .walked_bytes = problem.keys * row_bytes};
}

BackwardPass plan_pass(const AttentionProblem& problem, const BackwardConfig& config, int parts,
                       const Device& device) {
  const SchedulePlan order = plan_schedule(tile_grid(problem, config, parts), device);
  constexpr KernelClass kKernel{"attention_backward_sm90", "attention/backward_sm90.h", "BackwardSm90"};
  return {config, order,
          instantiate(kKernel, text(config), device, order.blocks, sm90::threads(BackwardConfig::kConsumers),
                      config.shared_bytes())};
}

KernelPlan plan_prepare(const AttentionProblem& problem, int padded_queries, int sum_dims,
                        const Device& device) {
  constexpr KernelClass kKernel{"attention_backward_prepare", "attention/backward_prepare.h",
                                "BackwardPrepare"};
  const ConfigText config = ConfigText("PrepareConfig")
                                .set("dtype", problem.dtype)
                                .set("value_dim", int(problem.value_dim))
                                .set("sum_dims", sum_dims);
  const i64 blocks = problem.batches * problem.query_heads * (padded_queries / PrepareConfig::kQueries);
  return instantiate(kKernel, config, device, blocks, PrepareConfig::kThreads, 0);
}

KernelPlan plan_finish(const AttentionProblem& problem, QuerySumLayout sums, const Device& device) {
  constexpr KernelClass kKernel{"attention_backward_finish", "attention/backward_finish.h", "BackwardFinish"};
  const ConfigText layout =
      ConfigText("QuerySumLayout").set("chunk_queries", sums.chunk_queries).set("dims", sums.dims);
  const ConfigText config = ConfigText("FinishConfig")
                                .set("dtype", problem.dtype)
                                .set("head_dim", int(problem.head_dim))
                                .set("sums", layout);
  const i64 warps = problem.batches * problem.query_heads * ceil_div(problem.queries, fragment::kWarpRows) *
                    swizzle::slabs(sums.dims);
  constexpr int kWarps = FinishConfig::kThreads / kWarpSize;
  return instantiate(kKernel, config, device, (warps + kWarps - 1) / kWarps, FinishConfig::kThreads, 0);
}

}  // namespace

std::vector<KernelPlan> BackwardPlan::kernels() const {
  std::vector<KernelPlan> all{prepare};
  for (const BackwardPass& pass : passes) all.push_back(pass.kernel);
  if (finish) all.push_back(*finish);
  return all;
}

BackwardBuffers backward_buffers(const AttentionProblem& problem) {
  check_supported(problem);
  const int parts = choose_parts(problem);
  const std::vector<BackwardConfig> passes = choose_passes(problem, parts);
  int padded = 0;
  for (const BackwardConfig& pass : passes) {
    padded = std::max(padded, round_up(problem.queries, pass.holds_keys() ? pass.block_rows : kHeldRows));
  }
  padded = round_up(padded, PrepareConfig::kQueries);
  const i64 rows = problem.batches * problem.query_heads * padded;
  const i64 statistics_offset = BackwardScratch::kCounters * sizeof(u32);
  const i64 query_sums_offset = statistics_offset + rows * statistics::kBytesPerQuery;
  return {parts, padded, statistics_offset, query_sums_offset,
          query_sums_offset + rows * sum_dims(passes) * 4};
}

BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device) {
  const BackwardBuffers buffers = backward_buffers(problem);
  check_supported(device);
  const std::vector<BackwardConfig> configs = choose_passes(problem, buffers.parts);
  BackwardPlan plan{
      buffers, plan_prepare(problem, buffers.padded_queries, sum_dims(configs), device), {}, {}};
  for (const BackwardConfig& config : configs) {
    plan.passes.push_back(plan_pass(problem, config, buffers.parts, device));
    if (config.sums_queries()) plan.finish = plan_finish(problem, config.query_sums(), device);
  }
  return plan;
}

}  // namespace fmha
