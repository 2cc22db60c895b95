// The sm90 forward kernel's tile sizes and launch.
#include "attention/sm90/config.h"
#include "attention/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {
namespace {

i64 padded_queries(const AttentionProblem& problem, int consumers) {
  return round_up(problem.queries, consumers * fragment::kWarpgroupRows);
}

Features features_of(const AttentionProblem& problem, Tiles tiles) {
  Features features = problem.features;
  features.listed = tiles == Tiles::kListed;
  if (features.listed) features.packed_gqa_heads = problem.packed_gqa_heads(fragment::kWarpgroupRows);
  return features;
}

// Q leaves room for little more than one block of K and V, and none for staging.
Sm90ForwardConfig choose_wide_forward(const AttentionProblem& problem, const Features& features,
                                      const Target& target) {
  const int slabs = swizzle::slabs(problem.head_dim), chunk_slabs = slabs % 2 == 0   ? 2
                                                                    : slabs % 3 == 0 ? 3
                                                                                     : 1;
  Sm90ForwardConfig config{.dtype = problem.dtype,
                           .qk_dtype = problem.dtype,
                           .head_dim = int(problem.head_dim),
                           .value_dim = int(problem.value_dim),
                           .key_chunk_dim = chunk_slabs * swizzle::kSlabColumns,
                           .slice_dim = slice_dim(problem.value_dim),
                           .consumers = 2,
                           .block_keys = 64,
                           .query_stages = 1,
                           .key_stages = slabs / chunk_slabs,
                           .value_stages = 1,
                           .features = features,
                           .kv = problem.kv};
  const auto fits = [&] { return config.shared_bytes() <= target.shared_bytes; };
  if (!fits()) config.block_keys = 48;
  if (++config.value_stages; !fits()) --config.value_stages;
  while (fits() && config.key_stages < 12) ++config.key_stages;
  config.key_stages -= !fits();
  return config;
}

// Transposing V loads the shared memory as much as one more consumer would, so three share it where they fit.
Sm90ForwardConfig fit_tf32_forward(Sm90ForwardConfig config, const AttentionProblem& problem,
                                   const Target& target) {
  const bool is_narrow = config.head_dim <= 64 && config.value_dim <= 64;
  config.consumers =
      is_narrow && !config.features.listed && 8 * padded_queries(problem, 3) <= 9 * padded_queries(problem, 2)
          ? 3
          : 2;
  config.block_keys = 64, config.staging_columns = 0;
  config.key_stages = config.transposed_stages = is_narrow ? 3 : 2;
  if (config.shared_bytes() > target.shared_bytes) config.value_stages = 1;
  return config;
}

Sm90ForwardConfig choose_forward(const AttentionProblem& problem, const Features& features,
                                 const Target& target) {
  if (problem.is_wide()) return choose_wide_forward(problem, features, target);
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  Sm90ForwardConfig config{.dtype = problem.dtype,
                           .qk_dtype = problem.eight_bit ? DType::kInt8 : problem.dtype,
                           .head_dim = head_dim,
                           .value_dim = value_dim,
                           .key_chunk_dim = head_dim,
                           .slice_dim = value_dim,
                           .consumers = 2,
                           .block_keys = value_dim <= 128 ? 128 : 64,
                           .query_stages = 1,
                           .key_stages = 2,
                           .value_stages = 2,
                           .queries_in_registers = head_dim <= 128 && value_dim <= 128 && !problem.eight_bit,
                           .staging_columns = least(round_up(value_dim, swizzle::kSlabColumns), 128),
                           .features = features,
                           .kv = problem.kv};
  if (problem.eight_bit)
    config.block_keys = least(config.block_keys, Int8Config{.head_dim = head_dim}.block_rows());
  if (problem.dtype == DType::kFloat32) return fit_tf32_forward(config, problem, target);
  if (features.listed) {
    config.staging_columns = 0;  // Its rows are not a box for TMA to store.
    if (config.shared_bytes() > target.shared_bytes) config.block_keys = 64;
    // Decoding needs more loads in flight, but a chunk is faster without them.
    const int most_stages = features.flat || problem.is_short() ? 4 : 2;
    config.key_stages = config.value_stages = most_stages;
    while (config.shared_bytes() > target.shared_bytes) config.value_stages = --config.key_stages;
    return config;
  }
  if (problem.eight_bit) {
    config.key_stages = 3;  // Each is held until its keys' terms have been used.
  } else if (head_dim <= 96 && value_dim <= 80) {
    // Exponentials and loads take as long as the MMAs here. More consumers overlap the first better, and
    // share the second. With three, a row takes an eighth longer than with four, but fewer may be padding.
    // Four leave too few registers for a producer that gathers.
    config.consumers =
        config.gathers() || 9 * padded_queries(problem, 3) < 8 * padded_queries(problem, 4) ? 3 : 4;
    config.block_keys = value_dim <= 64 ? 64 : 48;
    config.query_stages = head_dim <= 64 && value_dim <= 64 && !problem.may_stage_bias() ? 2 : 1;
    config.key_stages = config.value_stages = 4;
    config.queries_in_registers = false;
  }
  // Whether a bias can be staged depends on the number of keys.
  const bool leaves_room = problem.may_stage_bias() || (problem.ignores_capacity() && features.bias.count());
  config.features.bias.stages = leaves_room && !config.gathers();
  if (config.shared_bytes() > target.shared_bytes) config.staging_columns = swizzle::kSlabColumns;
  if (config.shared_bytes() > target.shared_bytes) config.block_keys = least(config.block_keys, 64);
  return config.gathers() ? config : with_bias_stages(config, problem, target);
}

TiledKernel latent_forward(const AttentionProblem& problem, const Features& features, const Target& target) {
  const i64 rows = (problem.only_decodes() ? 1 : problem.queries) * problem.group();
  Sm90LatentConfig config{.dtype = problem.dtype,
                          .head_dim = int(problem.head_dim),
                          .value_dim = int(problem.value_dim),
                          .stages = 4,
                          .reads_once = rows <= fragment::kWarpgroupRows,
                          .features = features,
                          .kv = problem.kv};
  while (config.shared_bytes() > target.shared_bytes) --config.stages;
  return {.kernel = {"attention_latent_sm90", "attention/sm90/latent.h", "LatentSm90", source_of(config)},
          .stationary_rows = consumer_queries(features),
          .block_rows = config.kBlockKeys,
          .slices = 0,
          .threads = sm90::threads(config.kConsumers),
          .shared_bytes = config.shared_bytes(),
          .packed_gqa_heads = features.packed_gqa_heads,
          .waits_for_list = true};
}

TensorMap code_map(const Int8Side& side, const AttentionProblem& problem, int box_rows, int box_heads = 1) {
  const runtime::ArrayShape shape{problem.batches, side.extents.rows, side.heads,
                                  round_up(problem.head_dim, Int8Config::kRotatedColumns), side.head_major()};
  return runtime::make_tensor_map(side.codes, shape,
                                  {.rows = box_rows,
                                   .columns = swizzle::kRowBytes,
                                   .value_bytes = 1,
                                   .swizzled = true,
                                   .heads = box_heads});
}

TensorMap terms_map(const Int8Side& keys, const AttentionProblem& problem, int box_rows) {
  return runtime::make_tensor_map(
      keys.terms, {problem.batches, problem.keys, keys.heads, sizeof(KeyTerms), keys.head_major()},
      {box_rows, sizeof(KeyTerms), 1, false});
}

}  // namespace

TiledKernel sm90_forward(const AttentionProblem& problem, const Choice& choice, Tiles tiles) {
  const Features features = features_of(problem, tiles);
  if (problem.kv.latent) return latent_forward(problem, features, choice.target);
  const Sm90ForwardConfig config = choose_forward(problem, features, choice.target);
  return {.kernel = {"attention_forward_sm90", "attention/sm90/forward.h", "ForwardSm90", source_of(config)},
          .stationary_rows = config.tile_queries(),
          .block_rows = config.block_keys,
          .slices = 0,
          .threads = sm90::threads(config.consumers),
          .shared_bytes = config.shared_bytes(),
          .scheduled_slices = config.slices(),
          .packed_gqa_heads = features.packed_gqa_heads};
}

void launch_sm90_forward(const ForwardLaunch& given) {
  const ScheduledKernel& scheduled = given.scheduled;
  const AttentionProblem& problem = given.call.problem;
  const int packed_heads = problem.query_heads / scheduled.schedule.heads;
  Sm90ForwardParams params{
      .query = given.queries.qk_map(fragment::kWarpgroupRows / packed_heads, packed_heads),
      .job = given.job,
      .kv = given.kv,
      .batches = int(problem.batches),
      .output = given.queries.vdo.data,
      .unscaled_output = given.unscaled_output};
  if (const int rows =
          is_gathered(problem.kv) ? problem.kv.page_box_rows(scheduled.block_rows) : scheduled.block_rows)
    params.key = given.keys.qk_map(rows), params.value = given.keys.vdo_map(rows);
  if (const Int8Params& int8 = given.int8; int8.keys.codes) {
    params.query = code_map(int8.queries, problem, fragment::kWarpgroupRows / packed_heads, packed_heads);
    params.key = code_map(int8.keys, problem, scheduled.block_rows);
    params.int8_queries = int8.queries,
    params.key_terms = terms_map(int8.keys, problem, scheduled.block_rows);
  }
  if (!given.job.list.tiles) {
    params.output_map = given.queries.vdo_map(fragment::kWarpRows);
    params.bias = given.call.bias_map(scheduled.stationary_rows);
  }
  launch(scheduled.kernel, given.call.stream, params);
}

}  // namespace fmha
