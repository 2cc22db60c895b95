// The sm90 tangent kernel's tile sizes and launch.
#include "attention/sm90/host/family.h"
#include "attention/sm90/tangent_config.h"
#include "host/launch.h"

namespace fmha {
namespace {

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

}  // namespace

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
             .job = given.job});
}

}  // namespace fmha
