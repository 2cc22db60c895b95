// The sm90 family's row: which problems it takes, its tile sizes, and its launches.
#include "attention/host/call.h"
#include "attention/host/plan/backward.h"
#include "attention/sm90/config.h"
#include "attention/sm90/tangent_config.h"
#include "host/launch.h"

namespace fmha {
namespace {

constexpr int kWidestHead = 576;  // A tile of Q then takes most of the shared memory.

Verdict sm90_verdict(const AttentionProblem& problem) {
  const auto refuse = [](const std::string& why) { return Verdict{&kSm90, false, why}; };
  if (problem.dtype == DType::kFloat32)
    return refuse("the sm90 kernels take float16 and bfloat16, not float32");
  for (const i64 dim : {problem.head_dim, problem.value_dim}) {
    if (dim % 8 != 0 || dim > kWidestHead)
      return refuse("the sm90 kernels take head dims that are multiples of 8 up to 576, not " +
                    std::to_string(dim));
  }
  if (problem.page_size) return refuse("the sm90 kernels take no pages");
  if (problem.is_short() && problem.forced != kSm90.name)
    return refuse("up to " + std::to_string(kMostShortQueries) +
                  " queries would leave most of an sm90 tile empty");
  return {&kSm90, true, "the values are 16-bit, and the head dims are multiples of 8 up to 576"};
}

// Gives the bias as many stages as fit, up to three.
template <class Config>
Config with_bias_stages(Config config, const AttentionProblem& problem, const Target& target) {
  int& stages = config.features.bias.stages = problem.may_stage_bias() ? 3 : 0;
  while (stages > 0 && config.shared_bytes() > target.shared_bytes) --stages;
  return config;
}

// Equal slices, as few as fit a consumer's registers.
int slice_dim(int dim) { return round_up(ceil_div(dim, ceil_div(dim, 256)), 32); }

// Q leaves room for little more than one block of K and V, and none for staging.
Sm90ForwardConfig choose_wide_forward(const AttentionProblem& problem, const Target& target) {
  const int slabs = swizzle::slabs(problem.head_dim), chunk_slabs = slabs % 2 == 0   ? 2
                                                                    : slabs % 3 == 0 ? 3
                                                                                     : 1;
  Sm90ForwardConfig config{.dtype = problem.dtype,
                           .head_dim = int(problem.head_dim),
                           .value_dim = int(problem.value_dim),
                           .key_chunk_dim = chunk_slabs * swizzle::kSlabColumns,
                           .slice_dim = slice_dim(problem.value_dim),
                           .consumers = 2,
                           .block_keys = 64,
                           .query_stages = 1,
                           .key_stages = slabs / chunk_slabs,
                           .value_stages = 1,
                           .features = problem.features};
  const auto fits = [&] { return config.shared_bytes() <= target.shared_bytes; };
  if (!fits()) config.block_keys = 48;
  if (++config.value_stages; !fits()) --config.value_stages;
  while (fits() && config.key_stages < 12) ++config.key_stages;
  config.key_stages -= !fits();
  return config;
}

Sm90ForwardConfig choose_forward(const AttentionProblem& problem, const Target& target) {
  if (problem.is_wide()) return choose_wide_forward(problem, target);
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  Sm90ForwardConfig config{.dtype = problem.dtype,
                           .head_dim = head_dim,
                           .value_dim = value_dim,
                           .key_chunk_dim = head_dim,
                           .slice_dim = value_dim,
                           .consumers = 2,
                           .block_keys = value_dim <= 128 ? 128 : 64,
                           .query_stages = 1,
                           .key_stages = 2,
                           .value_stages = 2,
                           .queries_in_registers = head_dim <= 128 && value_dim <= 128,
                           .staging_columns = least(round_up(value_dim, swizzle::kSlabColumns), 128),
                           .features = problem.features};
  if (head_dim <= 96 && value_dim <= 80) {
    // Exponentials and loads take as long as the MMAs here. More consumers overlap the first better, and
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

// dQ is accumulated in whole slabs. Of two, the second must be mostly real, and more leave no registers.
bool dq_accum_pays(const AttentionProblem& problem) {
  return greatest(problem.head_dim, problem.value_dim) <= 128 &&
         (problem.head_dim <= 64 || problem.head_dim > 96);
}

// Whether few tiles add to each block of dQ. Zeroing it then costs more than their waits for the first of
// them.
bool has_few_visits(const AttentionProblem& problem) {
  const Band band = problem.band();
  const i64 keys = std::min<i64>(problem.keys / (1 + problem.causal), i64(band.high) - band.low);
  return problem.features.segments || keys <= 8 * Sm90BackwardConfig::kStationaryRows;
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
  if (pass.accumulates_dq())
    return greatest(problem.head_dim, problem.value_dim) > 64 ? 64 : long_chain ? 96 : 128;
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
  const bool few_visits = has_room && has_few_visits(problem);
  constexpr int kFewestRows = 48;  // Below this, one more pass with larger blocks is faster.
  const int streamed = pass.kv_stationary() ? problem.queries : problem.keys,
            most = most_block_rows(problem, pass);
  for (int rows = most; rows >= kFewestRows; rows -= 16) {
    // A short main loop is cut into equal blocks, so that little of the last is padding.
    const bool evened = !pass.accumulates_dq() && streamed > most && streamed <= 2 * kMostBackwardRows;
    const int block_rows = evened ? round_up(ceil_div(streamed, ceil_div(streamed, rows)), 16) : rows;
    for (const auto& [stationary_qk_stages, streamed_vdo_stages] : {std::pair{2, 2}, {1, 2}, {1, 1}}) {
      Sm90BackwardConfig config{.dtype = problem.dtype,
                                .head_dim = int(problem.head_dim),
                                .value_dim = int(problem.value_dim),
                                .pass = pass,
                                .block_rows = block_rows,
                                .stationary_qk_stages = stationary_qk_stages,
                                .streamed_vdo_stages = streamed_vdo_stages,
                                .stores_first = pass.in_order || few_visits,
                                .rotates = few_visits && !pass.in_order &&
                                           longest_tile(problem, true) == TileGrid::Longest::kAllEqual,
                                .addends = has_room && takes_addends(problem.features),
                                .features = problem.backward_features(pass)};
      if (config.centers_tile() && stationary_qk_stages > 1)
        continue;  // The centered copy frees K's stage early.
      if (pass.accumulates_dq() && streamed_vdo_stages < 2) continue;
      config.features.bias.stages = problem.may_stage_bias();
      if (config.shared_bytes() <= target.shared_bytes) return with_bias_stages(config, problem, target);
    }
  }
  return std::nullopt;
}

TiledKernel sm90_forward(const AttentionProblem& problem, const Choice& choice, bool) {
  const Sm90ForwardConfig config = choose_forward(problem, choice.target);
  return {.kernel = {"attention_forward_sm90", "attention/sm90/forward.h", "ForwardSm90", source_of(config)},
          .stationary_rows = config.tile_queries(),
          .block_rows = config.block_keys,
          .slices = 0,
          .threads = sm90::threads(config.consumers),
          .shared_bytes = config.shared_bytes(),
          .scheduled_slices = config.slices()};
}

TiledKernel scores_kernel(const AttentionProblem& problem, Pass pass) {
  Sm90ScoresConfig config{problem.dtype, int(problem.head_dim), int(problem.value_dim), pass,
                          problem.backward_features(pass)};
  BiasFeatures& bias = config.features.bias;
  bias.stages = pass.sums_bias && problem.may_stage_bias() && bias.stageable() == problem.shared_bias.index;
  return {.kernel = {"attention_backward_sm90", "attention/sm90/scores.h", "ScoresSm90", source_of(config)},
          .stationary_rows = config.kRows,
          .block_rows = config.kRows,
          .slices = pass.sums_bias ? ceil_div(problem.keys, config.kRows) : 1,
          .threads = sm90::threads(config.kConsumers),
          .shared_bytes = config.shared_bytes()};
}

TiledKernel gradients_kernel(const AttentionProblem& problem, Pass pass) {
  const Sm90GradientsConfig config{
      problem.dtype,
      int(problem.head_dim),
      int(problem.value_dim),
      slice_dim(greatest(problem.head_dim, pass.value_gradient * problem.value_dim)),
      pass,
      problem.backward_features(pass)};
  return {
      .kernel = {"attention_backward_sm90", "attention/sm90/gradients.h", "GradientsSm90", source_of(config)},
      .stationary_rows = config.kRows,
      .block_rows = config.kStepRows,
      .slices = config.slices(),
      .threads = sm90::threads(config.kConsumers),
      .shared_bytes = config.shared_bytes()};
}

std::optional<TiledKernel> sm90_backward(const AttentionProblem& problem, const Choice& choice, Pass pass) {
  if (pass.loads_scores) return gradients_kernel(problem, pass);
  if (pass.sums_bias || problem.is_wide()) return scores_kernel(problem, pass);
  const std::optional<Sm90BackwardConfig> config = choose_backward(problem, pass, choice.target);
  if (!config) return std::nullopt;
  return TiledKernel{
      .kernel = {"attention_backward_sm90", "attention/sm90/backward.h", "BackwardSm90", source_of(*config)},
      .stationary_rows = Sm90BackwardConfig::kStationaryRows,
      .block_rows = config->block_rows,
      .slices = 0,
      .threads = sm90::threads(Sm90BackwardConfig::kConsumers),
      .shared_bytes = config->shared_bytes(),
      .dq_accum = config->dq_accum(),
      .takes_addends = config->addends};
}

void launch_sm90_forward(const ForwardLaunch& given) {
  const ScheduledKernel& scheduled = given.scheduled;
  launch(scheduled.kernel, given.call.stream,
         Sm90ForwardParams{.query = given.queries.qk_map(fragment::kWarpgroupRows),
                           .key = given.keys.qk_map(scheduled.block_rows),
                           .value = given.keys.vdo_map(scheduled.block_rows),
                           .output_map = given.queries.vdo_map(fragment::kWarpRows),
                           .bias = given.call.bias_map(scheduled.stationary_rows),
                           .tile_counter = given.tile_counter,
                           .job = given.job,
                           .output = given.queries.vdo.data,
                           .unscaled_output = given.unscaled_output});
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
             .tile_counter = given.tile_counter,
             .job = given.job,
             .chunk = given.chunk.blocks,
             .sharing_examples = examples,
             .example_splits = int(i64(given.job.schedule.batches) * examples / problem.batches)});
}

std::optional<Sm90TangentConfig> choose_tangent(const AttentionProblem& problem, const Tangents& tangents,
                                                const Target& target) {
  const Features& features = problem.features;
  const bool long_chain =
      features.alters_scores() || features.dropout || features.has_block_mask() || tangents.adds_to_scores();
  // O and dO take a register for each column. A key takes one in S and dS, and half of one in P and dP.
  const int free = (long_chain ? 176 : 200) - round_up(problem.value_dim, 16);
  const int query_registers = (1 + tangents.query) * round_up(problem.head_dim, 16) / 4;
  for (int keys = least(free * 2 / 3 / 16 * 16, 64); keys >= 32; keys -= 16) {
    for (int stages = 4; stages >= 2; --stages) {
      Sm90TangentConfig config{.dtype = problem.dtype,
                               .head_dim = int(problem.head_dim),
                               .value_dim = int(problem.value_dim),
                               .block_keys = keys,
                               .stages = stages,
                               .queries_in_registers = keys * 3 / 2 + query_registers <= free,
                               .features = features,
                               .tangents = tangents};
      config.features.bias.stages = 2 * problem.may_stage_bias();
      if (config.shared_bytes() <= target.shared_bytes) return with_bias_stages(config, problem, target);
    }
  }
  return std::nullopt;
}

std::optional<TiledKernel> sm90_tangent(const AttentionProblem& problem, const Choice& choice,
                                        const Tangents& tangents) {
  const std::optional<Sm90TangentConfig> config = choose_tangent(problem, tangents, choice.target);
  if (!config) return std::nullopt;
  return TiledKernel{
      .kernel = {"attention_tangent_sm90", "attention/sm90/tangent.h", "TangentSm90", source_of(*config)},
      .stationary_rows = Sm90TangentConfig::kTileQueries,
      .block_rows = config->block_keys,
      .slices = 0,
      .threads = sm90::threads(Sm90TangentConfig::kConsumers),
      .shared_bytes = config->shared_bytes()};
}

void launch_sm90_tangent(const TangentLaunch& given) {
  const int queries = fragment::kWarpgroupRows, keys = given.scheduled.block_rows;
  const Side &d_queries = given.d_queries, &d_keys = given.d_keys;
  launch(given.scheduled.kernel, given.call.stream,
         Sm90TangentParams{
             .query = {given.queries.qk_map(queries),
                       d_queries.qk.present() ? d_queries.qk_map(queries) : TensorMap{}},
             .key = {given.keys.qk_map(keys), d_keys.qk.present() ? d_keys.qk_map(keys) : TensorMap{}},
             .value = {given.keys.vdo_map(keys), d_keys.vdo.present() ? d_keys.vdo_map(keys) : TensorMap{}},
             .d_output = d_queries.vdo_map(fragment::kWarpRows),
             .bias = given.call.bias_map(given.scheduled.stationary_rows),
             .tile_counter = given.tile_counter,
             .job = given.job});
}

}  // namespace

const AttentionFamily kSm90Attention{.family = &kSm90,
                                     .decodes = false,
                                     .orders_dq = true,
                                     .streams_both_sides = true,
                                     .verdict = sm90_verdict,
                                     .forward = sm90_forward,
                                     .backward = sm90_backward,
                                     .launch_forward = launch_sm90_forward,
                                     .launch_backward = launch_sm90_backward,
                                     .tangent = sm90_tangent,
                                     .launch_tangent = launch_sm90_tangent};

}  // namespace fmha
