// The tangent call's operands, its plan and its handler.
#include <array>

#include "attention/host/call.h"
#include "attention/host/plan/forward.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

// The forward call's operands, and then the tangents. One that is left out is zero.
constexpr auto kTangentOperands = [] {
  constexpr Operand kOwn[] = {
      {.name = "d_query", .axes = "TNH", .dtype = "first", .broadcasts = true, .announced_by = "has_d_query"},
      {.name = "d_key", .axes = "RKH", .dtype = "first", .broadcasts = true, .announced_by = "has_d_key"},
      {.name = "d_value", .axes = "RKV", .dtype = "first", .broadcasts = true, .announced_by = "has_d_value"},
      {.name = "d_scale", .axes = "", .dtype = "float32", .announced_by = "has_d_scale"},
      {.name = "d_slopes", .axes = "N", .dtype = "float32", .announced_by = "has_d_slopes"},
      bias_operand("d_bias", "has_d_bias"),
      bias_operand("d_bias1", "has_d_bias1"),
      bias_operand("d_bias2", "has_d_bias2"),
      bias_operand("d_bias3", "has_d_bias3"),
  };
  std::array<Operand, std::size(kAttentionOperands) + std::size(kOwn)> all{};
  std::ranges::copy(kOwn, std::ranges::copy(kAttentionOperands, all.begin()).out);
  return all;
}();

struct TangentProblem : AttentionProblem {
  Tangents tangents;

  auto operator<=>(const TangentProblem&) const = default;
};

struct TangentPlan {
  Choice choice;
  ScheduledKernel scheduled;

  std::vector<KernelPlan> kernels() const { return scheduled.kernels(); }
};

// The scratch memory is laid out as the forward call's, without split-KV.
Size tangent_scratch_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  return kForwardBlockMaskOffset + block_mask_bytes(problem, lengths);
}

TangentPlan plan_tangent(const TangentProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  problem.require_scratch(tangent_scratch_bytes(problem, problem.lengths()).value);
  std::optional<TiledKernel> tiled = family_of(choice).tangent(problem, choice, problem.tangents);
  if (!tiled) {
    require(choice.family != &kWarp, "no tangent kernel fits this GPU's shared memory");
    TangentProblem for_warps = problem;
    for_warps.forced = kWarp.name;
    return plan_tangent(for_warps, device);
  }
  return {choice, schedule_query_tiles(problem, *tiled, 2 * problem.key_and_value_bytes(), device, choice)};
}

// The results are the tangents of the output and of the LSE.
void attention_tangent(Call& call) {
  const AttentionCall given(call);
  require(!given.problem.is_forward_only(),
          "the tangent kernels take no pages, and no scaled or 8-bit cache");
  const auto operand = [&](OperandName<kTangentOperands> name) -> Array& { return call.operands[name.row]; };
  Array &d_query = operand("d_query"), &d_key = operand("d_key"), &d_value = operand("d_value");
  given.layout.select(d_query, HeadLayout::kQuery);
  given.layout.select(d_key, HeadLayout::kKey);
  given.layout.select(d_value, HeadLayout::kValue);
  call.check_operands(kTangentOperands, call.results[0].batch(3), {{'S', given.problem.keys}});

  TangentProblem problem{given.problem,
                         {.query = d_query.present(),
                          .key = d_key.present(),
                          .value = d_value.present(),
                          .scale = operand("d_scale").present(),
                          .slopes = operand("d_slopes").present()}};
  problem.direction = Direction::kTangent;
  Tangents& tangents = problem.tangents;
  Extras d_extras = given.extras();
  d_extras.scales = operand("d_scale").as<float>(), d_extras.slopes = operand("d_slopes").as<float>();
  for (const Array& d_bias : std::span(&operand("d_bias"), BiasFeatures::kMost)) {
    if (!d_bias.present()) continue;
    require(d_bias.dtype() <= DType::kFloat32, "attention takes float16, bfloat16 and float32");
    const int index = tangents.bias.count();
    tangents.bias.of[index] = bias_format(given.pair_shape(d_bias), d_bias.dtype());
    d_extras.biases[index] = {.values = d_bias.data, .layout = given.layout_of(d_bias)};
    problem.allow(given.batches_of(d_bias));
    problem.misaligned = std::max(problem.misaligned, call.misaligned({}, {&d_bias}));
  }
  require(tangents.score_gemms() > 1 || tangents.scale || tangents.adds_to_scores(),
          "the tangent kernels need a tangent that moves the scores");
  problem.misaligned = std::max(problem.misaligned, call.misaligned({&d_query, &d_key, &d_value}));
  const std::array<const Array*, 6> matrices{&given["query"], &given["key"], &given["value"],
                                             &d_query,        &d_key,        &d_value};
  problem.features.sharing.operands = std::ranges::any_of(matrices, [&](const Array* array) {
    return array->present() && given.batches_of(*array).batches() < problem.batches;
  });
  if (problem.features.sharing.operands) {
    for (const Array* array : matrices) problem.allow(given.batches_of(*array));
  }

  const TangentPlan* plan = plan_to_launch<plan_tangent>(call, problem);
  if (call.dry_run) call.dry_run->scratch_bytes = tangent_scratch_bytes(problem, given.lengths());
  if (!plan) return;

  Array& d_output = call.results[0];
  given.layout.select(d_output, HeadLayout::kWhole);
  const i64 rows = problem.batches * problem.queries * problem.query_heads;
  d_output.rows_to_write(rows * problem.value_dim * bytes_of(problem.dtype));
  float* d_lse = call.results.at(1).values_to_write<float>(rows);
  char* scratch =
      call.results.back().rows_to_write<char>(tangent_scratch_bytes(problem, problem.lengths()).value);

  const Side queries = given.query_side(d_output, false), keys = given.key_side();
  const Side d_queries{d_query, d_output, {given.batches_of(d_query)}, false};
  const Side d_keys{d_key, d_value, {given.batches_of(d_key), given.batches_of(d_value)}, keys.ragged};
  const ScheduledKernel& scheduled = plan->scheduled;
  const TangentJob job{.primal = given.forward_job(scheduled, queries, d_lse, given.extras(), scratch),
                       .tangents = d_extras,
                       .d_query_batches = d_queries.batches.qk,
                       .d_key_batches = d_keys.batches.qk,
                       .d_value_batches = d_keys.batches.vdo};
  family_of(plan->choice).launch_tangent({given, scheduled, queries, keys, d_queries, d_keys, job});
}

}  // namespace

const Operation kAttentionTangent{"jax_fmha_attention_tangent", kTangentOperands, false,
                                  field_names<AttentionAttributes>(), attention_tangent};

}  // namespace fmha
