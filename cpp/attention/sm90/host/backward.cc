// The sm90 backward kernels' tile sizes and launches.
#include "attention/host/plan/backward/scratch.h"
#include "attention/sm90/backward_config.h"
#include "attention/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {
namespace {

// dQ is accumulated in whole slabs. Of two, the second must be mostly real, and more leave no registers.
bool dq_accum_pays(const AttentionProblem& problem) {
  return greatest(problem.head_dim, problem.value_dim) <= 128 &&
         (problem.head_dim <= 64 || problem.head_dim > 96);
}

// Whether few tiles add to each block of dQ. Zeroing it then costs more than their waits for the first of
// them.
bool has_few_visits(const AttentionProblem& problem) {
  return problem.features.segments || problem.typical_keys() <= 8 * Sm90BackwardConfig::kStationaryRows;
}

// Tiles that start at different blocks share the first stores evenly. But each must reach a block before the
// last one's use of it has left L2: they must start close together, and about all run at once.
bool may_rotate(const AttentionProblem& problem) {
  return longest_tile(problem, true) == TileGrid::Longest::kAllEqual && problem.dkv_splits == 1 &&
         problem.queries * problem.group() <= problem.keys &&
         problem.keys <= 128 * Sm90BackwardConfig::kStationaryRows;
}

// Whether the LSE and delta may be subtracted before the rest of the score chain.
bool takes_addends(const Features& features) { return features.only_adds_to_scores() && !features.dropout; }

// The most rows that a block can have before a consumer spills.
int most_block_rows(const AttentionProblem& problem, Pass pass) {
  const int gradient_registers = (pass.gives_qk_gradient() * round_up(problem.head_dim, 16) +
                                  pass.value_gradient * round_up(problem.value_dim, 16)) /
                                 2;
  const Features& features = problem.features;
  const bool long_chain = features.alters_scores() || features.dropout;
  if (pass.accumulates_dq() && greatest(problem.head_dim, problem.value_dim) > 64)
    return features.mods.gradient_reads > 1 ? 48 : 64;
  if (pass.accumulates_dq()) return long_chain ? 96 : 128;
  // A streamed row takes a register in S and dP together, and half as much again once they are packed. A bias
  // or the score chain's slopes take a quarter more, and the scale's gradient a half.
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
  if (pass.accumulates_dq() && !(pass.value_gradient && dq_accum_pays(problem))) return std::nullopt;
  const bool has_room = pass.accumulates_dq() && has_full_scratch(problem);
  const bool rotates = has_room && !pass.in_order && may_rotate(problem);
  constexpr int kFewestRows = 48;  // Below this, one more pass with larger blocks is faster.
  const int streamed = pass.kv_stationary() ? problem.queries : problem.keys,
            most = most_block_rows(problem, pass);
  for (int rows = most; rows >= kFewestRows; rows -= 16) {
    // A short main loop is cut into equal blocks, so that little of the last is padding.
    const bool evened = !pass.accumulates_dq() && streamed > most && streamed <= 2 * kMostBackwardRows;
    const int block_rows = evened ? round_up(ceil_div(streamed, ceil_div(streamed, rows)), 16) : rows;
    for (const auto& [stationary_qk_stages, streamed_vdo_stages] : {std::pair{2, 2}, {1, 2}, {1, 1}}) {
      Sm90BackwardConfig config{
          .dtype = problem.dtype,
          .head_dim = int(problem.head_dim),
          .value_dim = int(problem.value_dim),
          .pass = pass,
          .block_rows = block_rows,
          .stationary_qk_stages = stationary_qk_stages,
          .streamed_vdo_stages = streamed_vdo_stages,
          .stores_first = pass.in_order || rotates || (has_room && has_few_visits(problem)),
          .rotates = rotates,
          .addends = has_room && takes_addends(problem.features),
          .counts_tiles = has_room,
          .features = problem.backward_features(pass)};
      if (config.centers_tile() && stationary_qk_stages > 1)
        continue;  // The centered copy frees K's stage early.
      if (pass.accumulates_dq() && (streamed_vdo_stages < 2 || config.dq_accum().chunk_queries % 16))
        continue;
      config.features.bias.stages = problem.may_stage_bias();
      if (config.shared_bytes() <= target.shared_bytes) return with_bias_stages(config, problem, target);
    }
  }
  return std::nullopt;
}

// Shared memory decides the block, and the stationary tiles get the registers that it leaves.
std::optional<Sm90BackwardConfig> choose_tf32_backward(const AttentionProblem& problem, Pass pass,
                                                       const Target& target) {
  constexpr int kTileRegisters = 192;
  const Features features = problem.backward_features(pass);
  const bool long_chain = features.alters_scores() || features.dropout || features.has_block_mask();
  const int quarters = 4 + long_chain + 2 * features.scale_gradient;  // Of a register, for each streamed row.
  // A stationary tile takes as many registers as its gradient.
  const int qk = round_up(problem.head_dim, 16) / 2, vdo = round_up(problem.value_dim, 16) / 2;
  for (const int rows : {64, 48, 32}) {
    const int free =
        kTileRegisters - pass.gives_qk_gradient() * qk - pass.value_gradient * vdo - rows * quarters / 4;
    const bool holds_qk = qk <= free;
    for (const int transposed_stages : {2, 1}) {
      const Sm90BackwardConfig config{.dtype = problem.dtype,
                                      .head_dim = int(problem.head_dim),
                                      .value_dim = int(problem.value_dim),
                                      .pass = pass,
                                      .block_rows = rows,
                                      .stationary_qk_stages = 1,
                                      .streamed_vdo_stages = 2,
                                      .qk_in_registers = holds_qk,
                                      .vdo_in_registers = holds_qk * qk + vdo <= free,
                                      .transposed_stages = pass.gives_qk_gradient() * transposed_stages,
                                      .features = features};
      if (config.shared_bytes() <= target.shared_bytes) return with_bias_stages(config, problem, target);
    }
  }
  return std::nullopt;
}

TiledKernel scores_kernel(const AttentionProblem& problem, Pass pass) {
  Sm90ScoresConfig config{problem.dtype, int(problem.head_dim), int(problem.value_dim), pass,
                          problem.backward_features(pass)};
  BiasFeatures& bias = config.features.bias;
  bias.stages = pass.sums_bias && problem.may_stage_bias() && bias.stageable() == problem.shared_bias.index;
  return {
      .kernel = {"attention_backward_sm90", "attention/sm90/wide/scores.h", "ScoresSm90", source_of(config)},
      .stationary_rows = config.kRows,
      .block_rows = config.kRows,
      .slices = pass.sums_bias ? ceil_div(problem.keys, config.kRows) : 1,
      .threads = sm90::threads(config.kConsumers),
      .shared_bytes = config.shared_bytes(),
      .may_persist = pass.sums_bias};
}

TiledKernel gradients_kernel(const AttentionProblem& problem, Pass pass) {
  const Sm90GradientsConfig config{
      problem.dtype,
      int(problem.head_dim),
      int(problem.value_dim),
      slice_dim(greatest(problem.head_dim, pass.value_gradient * problem.value_dim)),
      pass,
      problem.backward_features(pass)};
  return {.kernel = {"attention_backward_sm90", "attention/sm90/wide/gradients.h", "GradientsSm90",
                     source_of(config)},
          .stationary_rows = config.kRows,
          .block_rows = config.kStepRows,
          .slices = config.slices(),
          .threads = sm90::threads(config.kConsumers),
          .shared_bytes = config.shared_bytes()};
}

TensorMap scores_map(const BackwardLaunch& given) {
  const AttentionProblem& problem = given.call.problem;
  const Pass pass = given.pass;
  if (!pass.stores_scores && !pass.loads_scores) return {};
  const int box_queries = pass.stores_scores     ? fragment::kWarpRows
                          : pass.kv_stationary() ? given.scheduled.block_rows
                                                 : given.scheduled.stationary_rows;
  return runtime::make_tensor_map(
      given.chunk.memory, {problem.batches * problem.query_heads, problem.queries, 2, given.chunk.most_keys},
      {box_queries, swizzle::kSlabColumns, 2, true});
}

}  // namespace

std::optional<TiledKernel> sm90_backward(const AttentionProblem& problem, const Choice& choice, Pass pass) {
  if (pass.loads_scores) return gradients_kernel(problem, pass);
  if (pass.sums_bias || problem.is_wide()) return scores_kernel(problem, pass);
  const std::optional<Sm90BackwardConfig> config =
      (problem.dtype == DType::kFloat32 ? choose_tf32_backward : choose_backward)(problem, pass,
                                                                                  choice.target);
  if (!config) return std::nullopt;
  return TiledKernel{.kernel = {"attention_backward_sm90", "attention/sm90/backward/kernel.h", "BackwardSm90",
                                source_of(*config)},
                     .stationary_rows = Sm90BackwardConfig::kStationaryRows,
                     .block_rows = config->block_rows,
                     .slices = 0,
                     .threads = sm90::threads(Sm90BackwardConfig::kConsumers),
                     .shared_bytes = config->shared_bytes(),
                     .dq_accum = config->dq_accum(),
                     .takes_addends = config->addends};
}

void launch_sm90_backward(const BackwardLaunch& given) {
  const AttentionProblem& problem = given.call.problem;
  const int examples = problem.shared_bias.examples;
  const int tile_rows = given.scheduled.stationary_rows, block_rows = given.scheduled.block_rows;
  launch(given.scheduled.kernel, given.call.stream,
         Sm90BackwardParams{
             .stationary_qk = given.stationary.qk_map(tile_rows),
             .stationary_vdo = given.stationary.vdo_map(tile_rows),
             .streamed_qk = given.streamed.qk_map(block_rows),
             .streamed_vdo = given.streamed.vdo_map(block_rows),
             .bias = given.call.bias_map(given.pass.kv_stationary() ? block_rows : tile_rows),
             .scores = scores_map(given),
             .stationary_extents = given.stationary.extents(),
             .streamed_extents = given.streamed.extents(),
             .job = given.job,
             .chunk = given.chunk.blocks,
             .sharing_examples = examples,
             .example_splits = int(i64(given.job.schedule.batches) * examples / problem.batches)});
}

}  // namespace fmha
