// The forward call's handler.
#include "attention/host/plan/forward.h"

#include "attention/host/call.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

PageTable page_table(const AttentionCall& given) {
  const i64 page_size = given.problem.kv.page_size, pool_rows = given["value"].last(3);
  if (!page_size) return {};
  require(page_size <= pool_rows && pool_rows <= kMaxLength,
          "a pool must have from one page to " + std::to_string(kMaxLength) + " rows");
  require(given.problem.key_heads * std::max(given.problem.head_dim, given.problem.value_dim) < 1 << 30,
          "a pool must have under 2^30 values for each position");
  return {given["page_table"].as<int>(), int(given["page_table"].last(1)), int(pool_rows / page_size)};
}

Int8Params round_to_int8(const AttentionCall& given, const Int8ScoresPlan& plan, char* scratch) {
  const auto side = [](const Array& x, const Array& used) {
    return Int8Side{x.data, x.extents(), int(x.last(2)), used.as<int>()};
  };
  Int8Params params{.queries = side(given["query"], given["used_queries"]),
                    .keys = side(given["key"], given["used_keys"]),
                    .bounds = given["bounds"].as<Bounds>(),
                    .query_blocks = plan.query_blocks};
  place_int8_scores(given.problem, scratch + int8_scores_offset(given.problem), params);
  launch(plan.statistics, given.stream, params), launch(plan.rounding, given.stream, params);
  return params;
}

// The results are the output, the LSE and lse_lo, with dropout perhaps the output before its scale, and with
// the attribute `has_max_score` each row's largest score, as [..., head, query].
void attention_forward(Call& call) {
  AttentionCall given(call);
  AttentionProblem& problem = given.problem;
  call.read("has_max_score", &problem.features.max_score);
  call.read("eight_bit", &problem.eight_bit);
  const ForwardPlan* plan = plan_to_launch<plan_forward>(call, problem);
  if (call.dry_run)
    call.dry_run->scratch_bytes = forward_scratch_bytes(problem, given.lengths(), call.dry_run->pieces);
  if (!plan) return;

  given.layout.select(call.results[0], HeadLayout::kWhole);
  const i64 rows = problem.result_batches() * problem.queries * problem.query_heads;
  const i64 output_bytes = rows * problem.value_dim * bytes_of(problem.dtype);
  const bool wants_unscaled = call.results.size() > 4u + problem.features.max_score;
  require(!wants_unscaled || problem.features.dropout, "only a call with dropout has an unscaled output");
  void* output = call.results.at(0).rows_to_write(output_bytes);
  float* lse = call.results.at(1).values_to_write<float>(rows);
  Extras extras = given.extras();
  extras.lse_lo = call.results.at(2).values_to_write<float>(rows);
  if (problem.features.max_score)
    extras.max_scores = call.results.at(3 + wants_unscaled).values_to_write<float>(rows);
  void* unscaled_output = wants_unscaled ? call.results[3].rows_to_write(output_bytes) : nullptr;
  char* scratch = call.results.back().rows_to_write<char>(plan->split_kv_offset);

  // The queries are not ragged: one past the length reaches only its own row, which must be written.
  const Side queries = given.query_side(call.results[0], false), keys = given.key_side();
  const ScheduledKernel& scheduled = plan->scheduled;
  const Int8Params int8 = plan->int8 ? round_to_int8(given, *plan->int8, scratch) : Int8Params{};
  ForwardJob job = given.forward_job(scheduled, queries, lse, extras, scratch);
  char* splits = scratch + plan->split_kv_offset;
  const ReducePlan* reduce = plan->reduce();
  if (reduce) job.partials = reduce->in(splits);
  if (plan->list) {
    job.list = plan->list->in(splits), job.tile_counter = reinterpret_cast<u32*>(scratch);
    launch(plan->list->kernel, call.stream,
           TileListParams{job.extras, job.band, given["query_starts"].as<int>(), plan->list->pieces,
                          plan->list->block_pieces, job.schedule.heads, job.group, plan->list->limits,
                          job.list, job.tile_counter});
  }
  SplitKv split{};
  if (plan->split_kv)
    split = {plan->split_kv->partials, plan->split_kv->fewest_blocks, reinterpret_cast<Span*>(splits)};
  const KvArrays kv{keys.qk.data, keys.vdo.data, page_table(given)};
  family_of(plan->choice)
      .launch_forward({given, scheduled, queries, keys, job, kv, split, unscaled_output, int8});
  if (reduce) {
    launch(reduce->kernel, call.stream,
           SplitKvReduceParams{output, job.output_extents, lse, job.extras, job.partials, split.partials_used,
                               job.list, u32(reduce->queries), reduce->column_lanes, unscaled_output});
  }
}

}  // namespace

const Operation kAttentionForward{"jax_fmha_attention_forward", kAttentionOperands, false,
                                  field_names<AttentionAttributes>(), attention_forward};

}  // namespace fmha
