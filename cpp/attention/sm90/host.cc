#include "attention/host/sm90.h"

#include "attention/sm90/config.h"

namespace fmha {
namespace {

// Gives the bias as many stages as fit, up to three.
template <class Config>
Config with_bias_stages(Config config, const AttentionProblem& problem, const Target& target) {
  int& stages = config.features.bias.stages = problem.may_stage_bias() ? 3 : 0;
  while (stages > 0 && config.shared_bytes() > target.shared_bytes) --stages;
  return config;
}

Sm90ForwardConfig choose_forward(const AttentionProblem& problem, const Target& target) {
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  Sm90ForwardConfig config{.dtype = problem.dtype,
                           .head_dim = head_dim,
                           .value_dim = value_dim,
                           .consumers = 2,
                           .block_keys = value_dim <= 128 ? 128 : 64,
                           .query_stages = 1,
                           .key_stages = 2,
                           .value_stages = 2,
                           .queries_in_registers = head_dim <= 128 && value_dim <= 128,
                           .staging_columns = least(round_up(value_dim, swizzle::kSlabColumns), 128),
                           .features = problem.forward_features()};
  if (head_dim <= 96 && value_dim <= 80) {
    // Exponentials and copies take as long as the products here. More consumers overlap the first better, and
    // share the second.
    config.consumers = 4;
    config.block_keys = value_dim <= 64 ? 64 : 48;
    config.query_stages = head_dim <= 64 && value_dim <= 64 && !problem.may_stage_bias() ? 2 : 1;
    config.key_stages = config.value_stages = 4;
    config.queries_in_registers = false;
  }
  config.features.bias.stages = problem.may_stage_bias();
  if (config.shared_bytes() > target.shared_bytes) config.staging_columns = swizzle::kSlabColumns;
  if (config.shared_bytes() > target.shared_bytes) config.block_keys = least(config.block_keys, 64);
  return with_bias_stages(config, problem, target);
}

ConfigText text(const Sm90ForwardConfig& config) {
  return ConfigText("Sm90ForwardConfig")
      .set("dtype", config.dtype)
      .set("head_dim", config.head_dim)
      .set("value_dim", config.value_dim)
      .set("consumers", config.consumers)
      .set("block_keys", config.block_keys)
      .set("query_stages", config.query_stages)
      .set("key_stages", config.key_stages)
      .set("value_stages", config.value_stages)
      .set("queries_in_registers", config.queries_in_registers)
      .set("staging_columns", config.staging_columns)
      .set("features", config.features);
}

// The sums are of whole slabs. Of two, the second must be mostly real, and more leave no registers.
bool sums_pay(const AttentionProblem& problem) {
  return greatest(problem.head_dim, problem.value_dim) <= 128 &&
         (problem.head_dim <= 64 || problem.head_dim > 96);
}

// The most rows that a block can have before a consumer spills.
int most_block_rows(const AttentionProblem& problem, Pass pass) {
  const int gradient_registers = (pass.gives_qk_gradient() * round_up(problem.head_dim, 16) +
                                  pass.value_gradient * round_up(problem.value_dim, 16)) /
                                 2;
  const Features features = problem.features();
  const bool long_chain = features.alters_scores() || features.dropout;
  if (pass.accumulates_dq())
    return greatest(problem.head_dim, problem.value_dim) > 64 ? 64 : long_chain ? 96 : 128;
  // A row of the block takes a register in the scores and their gradients, and half as much again when
  // packed. A bias or the softcap's slopes take a quarter more, and the scale's gradient a half.
  const int free = (pass.needs_score_gradient() ? 232 : 208) - gradient_registers;
  const int quarters =
      (pass.needs_score_gradient() ? 6 : 4) + long_chain + 2 * problem.backward_features(pass).scale_gradient;
  const int rows = free * 4 / quarters;
  // Storing two gradients that end inside a slab takes a few more.
  const bool ragged = pass.key_gradient && pass.value_gradient &&
                      (problem.head_dim | problem.value_dim) % swizzle::kSlabColumns;
  return clamp(rows / 16 * 16 - (ragged && rows >= 80 ? 16 : 0), 0, kMostBackwardRows);
}

std::optional<Sm90BackwardConfig> choose_backward(const AttentionProblem& problem, Pass pass,
                                                  const Target& target) {
  if (pass.accumulates_dq() && !sums_pay(problem)) return std::nullopt;
  constexpr int kFewestRows = 48;  // Below this, one more pass with larger blocks is faster.
  const int walked = pass.kv_stationary() ? problem.queries : problem.keys,
            most = most_block_rows(problem, pass);
  for (int rows = most; rows >= kFewestRows; rows -= 16) {
    // A short walk is cut into equal blocks, so that little of the last is padding.
    const bool evened = !pass.accumulates_dq() && walked > most && walked <= 2 * kMostBackwardRows;
    const int block_rows = evened ? round_up(ceil_div(walked, ceil_div(walked, rows)), 16) : rows;
    for (const auto& [stationary_qk_stages, streamed_vdo_stages] : {std::pair{2, 2}, {1, 2}, {1, 1}}) {
      Sm90BackwardConfig config{.dtype = problem.dtype,
                                .head_dim = int(problem.head_dim),
                                .value_dim = int(problem.value_dim),
                                .pass = pass,
                                .block_rows = block_rows,
                                .stationary_qk_stages = stationary_qk_stages,
                                .streamed_vdo_stages = streamed_vdo_stages,
                                .features = problem.backward_features(pass)};
      if (config.centers_tile() && stationary_qk_stages > 1)
        continue;  // The copy frees the keys' slot early.
      config.features.bias.stages = problem.may_stage_bias();
      if (config.shared_bytes() <= target.shared_bytes) return with_bias_stages(config, problem, target);
    }
  }
  return std::nullopt;
}

ConfigText text(const Sm90BackwardConfig& config) {
  return ConfigText("Sm90BackwardConfig")
      .set("dtype", config.dtype)
      .set("head_dim", config.head_dim)
      .set("value_dim", config.value_dim)
      .set("pass", config.pass)
      .set("block_rows", config.block_rows)
      .set("stationary_qk_stages", config.stationary_qk_stages)
      .set("streamed_vdo_stages", config.streamed_vdo_stages)
      .set("features", config.features);
}

}  // namespace

TiledKernel sm90_forward(const AttentionProblem& problem, const Target& target) {
  const Sm90ForwardConfig config = choose_forward(problem, target);
  return {.kernel = {"attention_forward_sm90", "attention/sm90/forward.h", "ForwardSm90"},
          .config = text(config),
          .stationary_rows = config.tile_queries(),
          .block_rows = config.block_keys,
          .slices = 0,
          .threads = sm90::threads(config.consumers),
          .shared_bytes = config.shared_bytes()};
}

std::optional<TiledPass> sm90_backward(const AttentionProblem& problem, Pass pass, const Target& target) {
  const std::optional<Sm90BackwardConfig> config = choose_backward(problem, pass, target);
  if (!config) return std::nullopt;
  return TiledPass{pass,
                   config->dq_accum(),
                   {.kernel = {"attention_backward_sm90", "attention/sm90/backward.h", "BackwardSm90"},
                    .config = text(*config),
                    .stationary_rows = Sm90BackwardConfig::kStationaryRows,
                    .block_rows = config->block_rows,
                    .slices = 0,
                    .threads = sm90::threads(Sm90BackwardConfig::kConsumers),
                    .shared_bytes = config->shared_bytes()}};
}

}  // namespace fmha
