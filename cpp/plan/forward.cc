#include "plan/forward.h"

namespace fmha {
namespace {

ForwardConfig choose_config(const AttentionProblem& problem) {
  ForwardConfig config{.dtype = problem.dtype,
                       .head_dim = int(problem.head_dim),
                       .value_dim = int(problem.value_dim),
                       .consumers = 2,
                       .block_keys = 128,
                       .query_stages = 1,
                       .key_stages = 2,
                       .value_stages = 2,
                       .queries_in_registers = true,
                       .outbox_columns = least(round_up(problem.value_dim, swizzle::kSlabColumns), 128)};
  if (problem.head_dim <= 64) {
    config.consumers = 4;
    config.block_keys = 64;
    config.query_stages = 2;
    config.key_stages = config.value_stages = 4;
    config.queries_in_registers = false;
  } else if (problem.head_dim > 128) {
    config.block_keys = 64;
    config.queries_in_registers = false;
  }
  return config;
}

ConfigText text(const ForwardConfig& config) {
  return ConfigText("ForwardConfig")
      .set("dtype", config.dtype)
      .set("head_dim", config.head_dim)
      .set("value_dim", config.value_dim)
      .set("consumers", config.consumers)
      .set("block_keys", config.block_keys)
      .set("query_stages", config.query_stages)
      .set("key_stages", config.key_stages)
      .set("value_stages", config.value_stages)
      .set("queries_in_registers", config.queries_in_registers)
      .set("outbox_columns", config.outbox_columns);
}

}  // namespace

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device) {
  check_supported(problem);
  check_supported(device);
  const ForwardConfig config = choose_config(problem);
  const SchedulePlan order =
      plan_schedule({.tiles = ceil_div(problem.queries, config.tile_queries()),
                     .heads = int(problem.query_heads),
                     .batches = int(problem.batches),
                     .longest = problem.causal ? TileGrid::Longest::kLast : TileGrid::Longest::kAllEqual,
                     .sharing_heads = problem.group(),
                     .walked_bytes = problem.keys * (problem.head_dim + problem.value_dim) * 2},
                    device);
  constexpr KernelClass kKernel{"attention_forward_sm90", "attention/forward_sm90.h", "ForwardSm90"};
  return {config, order,
          instantiate(kKernel, text(config), device, order.blocks, sm90::threads(config.consumers),
                      config.shared_bytes())};
}

}  // namespace fmha
