// The handlers of the backward call, and of the shift pass as a call of its own.
#include "attention/host/plan/backward/passes.h"

#include "attention/host/call.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

struct Gradients {
  void* query;  // Or that of the shift.
  Extents query_extents;
  void *key = nullptr, *value = nullptr;
  Extents key_extents = {};  // And the value's.
};

AttentionCall backward_call(Call& call) {
  AttentionCall given(call);
  require(!given.problem.is_forward_only(),
          "the backward kernels take no pages, and no scaled or 8-bit cache");
  given.problem.direction = Direction::kBackward;
  return given;
}

void launch_backward(const AttentionCall& given, const BackwardPlan& plan, Extras extras, Gradients gradients,
                     const Array& scratch_array) {
  const AttentionProblem& problem = given.problem;
  const AttentionAttributes& attributes = given.attributes;
  const bool* key_flags = given["key_flags"].as<bool>();
  require(!key_flags || given["lse_lo"].present(), "key flags need lse_lo");
  extras.lse_lo = const_cast<float*>(given["lse_lo"].as<float>());

  char* memory = scratch_array.rows_to_write<char>(plan.layout.bytes.value);
  const BackwardScratch scratch{
      .header = reinterpret_cast<BackwardScratch::Header*>(memory),
      .all_semaphores = reinterpret_cast<u32*>(memory + sizeof(BackwardScratch::Header)),
      .all_lse_delta = reinterpret_cast<float*>(memory + plan.layout.lse_delta.value),
      .all_addends = plan.has_addends
                         ? reinterpret_cast<lse_delta::Addends*>(memory + plan.layout.addends.value)
                         : nullptr,
      .all_dq_accum = reinterpret_cast<float*>(memory + plan.layout.dq_accum.value),
      .heads = int(problem.query_heads),
      .padded_queries = plan.padded_queries};
  if (plan.prepare) {
    runtime::clear_bytes(scratch.header, plan.layout.lse_delta.value, given.stream);
    launch(*plan.prepare, given.stream,
           PrepareParams{.output = given["output"].data,
                         .output_gradient = given["d_output"].data,
                         .output_extents = given["output"].extents(),
                         .output_batches = given.batches_of(given["output"]),
                         .output_gradient_batches = given.batches_of(given["d_output"]),
                         .lse = given["lse"].as<float>(),
                         .lse_gradient = given["d_lse"].as<float>(),
                         .scratch = scratch,
                         .queries = int(problem.queries),
                         .scale = attributes.scale,
                         .kept_scale = attributes.kept_scale,
                         .scales = extras.scales,
                         .key_flags = key_flags,
                         .flag_count = key_flags ? int(problem.batches * problem.key_heads) : 0});
  }

  const Side queries = given.query_side(given["d_output"], problem.features.bounds), keys = given.key_side();
  u32* tile_counter = scratch.header->tile_counters;
  Extras with_block_mask;
  const auto launch_pass = [&](const BackwardPass& planned, Span chunk) {
    const auto& [pass, scheduled] = planned;
    const bool by_keys = pass.kv_stationary();
    const Side &stationary = by_keys ? keys : queries, &streamed = by_keys ? queries : keys;
    const Band band = by_keys ? problem.band().transposed() : problem.band();
    const u32* needed =
        problem.backward_features(pass).key_flags ? &scratch.header->has_flagged_head : nullptr;
    if (!pass.loads_scores && chunk.begin == 0)
      with_block_mask =
          given.with_block_mask(extras, scheduled, band, memory + plan.layout.block_mask.value, needed);
    const BackwardJob job{.qk_gradient = by_keys ? gradients.key : gradients.query,
                          .value_gradient = gradients.value,
                          .gradient_extents = by_keys ? gradients.key_extents : gradients.query_extents,
                          .scratch = scratch,
                          .schedule = scheduled.schedule,
                          .tile_counter = scheduled.uses_tile_counter ? tile_counter++ : nullptr,
                          .band = band,
                          .group = problem.group(),
                          .splits = problem.dkv_splits,
                          .scale = attributes.scale,
                          .lse = given["lse"].as<float>(),
                          .extras = with_block_mask,
                          .stationary_batches = stationary.batches,
                          .streamed_batches = streamed.batches,
                          .key_centers = given["key_center"].as(),
                          .key_flags = key_flags,
                          .key_heads = int(problem.key_heads),
                          .lse_gradient = given["d_lse"].as<float>()};
    const BackwardLaunch launched{
        given,
        scheduled,
        pass,
        stationary,
        streamed,
        job,
        {memory + plan.layout.scores.value, int(plan.layout.chunk_keys.value), chunk}};
    if (plan.is_short()) {
      family_of(plan.choice).launch_short_backward(launched, gradients.key, gradients.key_extents);
    } else {
      family_of(plan.choice).launch_backward(launched);
    }
  };
  const int blocks = ceil_div(problem.keys, kMostBackwardRows),
            chunk = plan.layout.chunk_keys.value / kMostBackwardRows;
  const auto chunked = std::ranges::find_if(
      plan.passes, [](const BackwardPass& planned) { return planned.pass.stores_scores; });
  for (const BackwardPass& planned : std::span(plan.passes.begin(), chunked))
    launch_pass(planned, {0, blocks});
  for (int first = 0; chunked != plan.passes.end() && first < blocks; first += chunk) {
    for (const BackwardPass& planned : std::span(chunked, plan.passes.end()))
      launch_pass(planned, {first, least(first + chunk, blocks)});
  }

  if (plan.finish) {
    launch(
        *plan.finish, given.stream,
        FinishParams{.query_gradient = static_cast<u16*>(gradients.query),
                     .extents = gradients.query_extents,
                     .scratch = scratch,
                     .queries = int(problem.queries),
                     .batches = int(problem.batches),
                     .scale = attributes.scale * (problem.features.centers_keys ? 2 : 1),  // See KeyCenter.
                     .scales = extras.scales,
                     .group = problem.group(),
                     .tiles = plan.passes.back().scheduled.schedule.tiles * problem.dkv_splits});
  }
}

// dQ is stored as Q is, so with fused QKV its array has room for dK and dV. They go there, unless they have
// arrays of their own: [..., key, head, split, column], or with heads first [..., head, split, key, column].
Gradients gradients_in(const AttentionCall& given, std::span<const Array> results) {
  const AttentionProblem& problem = given.problem;
  const auto part = [&](HeadLayout::Part which) {
    Array view = results[0];
    given.layout.select(view, which);
    return view;
  };
  const bool in_qkv = problem.fused_qkv && !results[1].present();
  const Array d_query = part(HeadLayout::kQuery), d_key = in_qkv ? part(HeadLayout::kKey) : results[1],
              d_value = in_qkv ? part(HeadLayout::kValue) : results[2];
  const i64 query_rows = problem.batches * problem.queries * problem.query_heads;
  const i64 key_heads = problem.key_heads * problem.dkv_splits;
  const i64 key_column_bytes = problem.batches * problem.keys * key_heads *
                               bytes_of(problem.dkv_splits > 1 ? DType::kFloat32 : problem.dtype);
  return {d_query.rows_to_write(query_rows * problem.head_dim * bytes_of(problem.dtype)), d_query.extents(),
          d_key.rows_to_write(key_column_bytes * problem.head_dim),
          d_value.rows_to_write(key_column_bytes * problem.value_dim),
          in_qkv ? d_key.extents() : Extents::dense(problem.keys, key_heads, given.layout.heads_first)};
}

// The first bias that varies with the query and the key, and whose gradient sums only consecutive examples.
SharedBias find_shared_bias(const AttentionCall& given, std::span<const Array> d_biases) {
  for (int i = 0; i < given.problem.features.bias.count(); ++i) {
    const BiasFormat& format = given.problem.features.bias.of[i];
    if (!format.gradient || !format.by_query || !format.by_key ||
        d_biases[i].last(3) != given.problem.query_heads)
      continue;
    const int examples = given.problem.batches / given.batches_of(d_biases[i]).batches();
    if (given.batches_of(d_biases[i]).is_constant_over(examples) &&
        given.batches_of(given.bias(i)).is_constant_over(examples))
      return {i, examples};
  }
  return {};
}

// The results are dQ, dK and dV; each bias's gradient, or a placeholder if there is no bias; and each
// table's, as [..., copy, value]. An absent one of the last two kinds is not wanted.
void attention_backward(Call& call) {
  AttentionCall given = backward_call(call);
  AttentionProblem& problem = given.problem;
  const size_t biases = greatest(problem.features.bias.count(), 1);
  require(call.results.size() >= 4 + biases, "a call has too few results");
  const Array& d_key = call.results[1];
  const auto d_biases = std::span(call.results).subspan(3, biases),
             d_tables = std::span(call.results).first(call.results.size() - 1).subspan(3 + biases);
  require(d_tables.size() <= Tables::kMost, "a call has too many tables");
  if (d_key.present() || !problem.fused_qkv)
    problem.dkv_splits = d_key.last(given.layout.heads_first ? 3 : 2);
  for (size_t i = 0; i < biases; ++i) {
    problem.features.bias.of[i].gradient = d_biases[i].present();
    problem.allow(given.batches_of(d_biases[i]));
  }
  const auto is_per_example = [&](const Array& x) {
    return x.present() && given.batches_of(x).batches() == problem.batches;
  };
  problem.shares_bias_gradients =
      std::ranges::any_of(d_biases, &Array::present) && std::ranges::none_of(d_biases, is_per_example);
  for (const Array& d_table : d_tables) problem.allow(given.batches_of(d_table, 2));
  if (!call.is_symbolic()) problem.shared_bias = find_shared_bias(given, d_biases);
  if (call.dry_run) problem.batches = ceil_div(Size(problem.batches), call.dry_run->devices).value;
  const BackwardPlan* plan = plan_to_launch<plan_backward>(call, problem);
  if (call.dry_run) {
    call.dry_run->result_splits = call.is_symbolic() ? 1 : choose_dkv_splits(problem);
    call.dry_run->scratch_bytes = backward_layout(problem, given.lengths()).bytes;
  }
  if (!plan) return;

  Extras extras = given.extras();
  // Kernels add to these atomically.
  for (size_t i = 0; i < biases; ++i) {
    const Array& d_bias = d_biases[i];
    if (!d_bias.present()) continue;
    extras.biases[i].gradient = d_bias.rows_to_write<float>(d_bias.size() * sizeof(float));
    extras.biases[i].gradient_layout = given.layout_of(d_bias);
    runtime::clear_bytes(d_bias.data, d_bias.bytes(), call.stream);
  }
  for (size_t i = 0; i < d_tables.size(); ++i) {
    if (!d_tables[i].present()) continue;
    Tables::Table& table = extras.tables.of[i];
    require(d_tables[i].last(1) == table.size, "a table and its gradient differ in size");
    table.gradient = d_tables[i].values_to_write<float>(d_tables[i].size()),
    table.copies = d_tables[i].last(2);
    runtime::clear_bytes(table.gradient, d_tables[i].bytes(), call.stream);
    extras.tables.gradient_batches = given.batches_of(d_tables[i], 2);  // The same for all.
  }
  launch_backward(given, *plan, extras, gradients_in(given, call.results), call.results.back());
}

// The result is [..., query, head, 1], or has the three columns of DsRowSums.
void attention_shift_gradient(Call& call) {
  AttentionCall given = backward_call(call);
  AttentionProblem& problem = given.problem;
  problem.features.scale_gradient = call.results.at(0).last(1) > 1;
  const BackwardPlan* plan = plan_to_launch<plan_shift_gradient>(call, problem);
  if (call.dry_run) call.dry_run->scratch_bytes = backward_layout(problem, given.lengths(), false).bytes;
  if (!plan) return;

  const i64 rows = problem.batches * problem.queries * problem.query_heads;
  void* sums = call.results[0].values_to_write<float>(rows * (problem.features.scale_gradient ? 3 : 1));
  launch_backward(given, *plan, given.extras(), {sums, call.results[0].extents()}, call.results.back());
}

}  // namespace

const Operation kAttentionBackward{"jax_fmha_attention_backward", kAttentionOperands, true,
                                   field_names<AttentionAttributes>(), attention_backward};
const Operation kAttentionShiftGradient{"jax_fmha_attention_shift_gradient", kAttentionOperands, true,
                                        field_names<AttentionAttributes>(), attention_shift_gradient};

}  // namespace fmha
