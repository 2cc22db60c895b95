#include "attention/host/launch.h"

#include "attention/sm90/config.h"
#include "attention/warp/config.h"
#include "host/launch.h"

namespace fmha {
namespace {

// The queries' side or the keys', with its two operands: those of the head dim and of the value dim.
struct Side {
  const AttentionProblem& problem;
  Extents extents;
  SharedArray score, value;
  bool ragged;

  SideBatches batches() const { return {score.batches, value.batches}; }

  TensorMap score_map(int box_rows) const { return map(score, problem.head_dim, box_rows); }
  TensorMap value_map(int box_rows) const { return map(value, problem.value_dim, box_rows); }

  TensorMap map(const SharedArray& array, i64 columns, int box_rows) const {
    const i64 batches = array.batches.batches();
    return runtime::make_tensor_map(array.data, {batches, extents.rows, extents.heads, columns},
                                    {box_rows, swizzle::kSlabColumns, 2, true}, ragged);
  }
};

Side query_side(const AttentionProblem& problem, const SharedArray& query, const SharedArray& output,
                bool ragged) {
  return {problem, {int(problem.queries), int(problem.query_heads)}, query, output, ragged};
}

Side key_side(const AttentionProblem& problem, const SharedArray& key, const SharedArray& value) {
  return {problem, {int(problem.keys), int(problem.key_heads)}, key, value, problem.extras.bounds};
}

PairLayout layout_of(const PairShape& shape, const SharedArray& array) {
  return {array.batches, int(shape.heads), shape.queries > 1 ? int(shape.keys) : 0, shape.keys > 1,
          shape.queries * shape.keys};
}

// Each [query, key] matrix of the bias is a batch of the map.
TensorMap bias_map(const AttentionProblem& problem, const void* bias, int box_queries) {
  if (!problem.may_stage_bias()) return {};
  const PairShape& shape = problem.extras.bias;
  return runtime::make_tensor_map(bias, {shape.batches * shape.heads, shape.queries, 1, shape.keys},
                                  {box_queries, swizzle::kSlabColumns, 2, true}, false);
}

Extras extras_of(const AttentionProblem& problem, const ExtraArrays& arrays, const AttentionValues& values,
                 float* lse_lo) {
  return {.queries = int(problem.queries),
          .keys = int(problem.keys),
          .heads = int(problem.query_heads),
          .bounds = arrays.bounds,
          .query_segments = arrays.query_segments,
          .key_segments = arrays.key_segments,
          .mask = {},
          .bias = arrays.bias.data,
          .mask_layout = layout_of(problem.extras.mask, arrays.mask),
          .bias_layout = layout_of(problem.extras.bias, arrays.bias),
          .bias_gradient_layout = {},
          .bias_gradient = nullptr,
          .lse_lo = lse_lo,
          .slopes = arrays.slopes,
          .sinks = arrays.sinks,
          .seeds = arrays.seeds,
          .softcap = values.softcap,
          .dropout_threshold = u32(values.dropout_threshold),
          .kept_scale = values.kept_scale,
          .block_mask = {},
          .origins = arrays.origins,
          .tables = arrays.tables,
          .scales = arrays.scales};
}

// Lists the blocks that a kernel is to visit, if it needs that, and returns the extras for it.
Extras surveyed(Extras extras, const ScheduledKernel& scheduled, const Band& band, const SharedArray& mask,
                char* memory, runtime::Stream stream, const u32* needed = nullptr) {
  if (const auto& survey = scheduled.survey) {
    extras.mask = survey->bits, extras.block_mask = survey->lists;
    extras.mask.words = reinterpret_cast<u32*>(memory);
    extras.block_mask.words = reinterpret_cast<int*>(memory + survey->bits.bytes());
    if (survey->pack_mask)
      launch(*survey->pack_mask, stream,
             PackMaskParams{static_cast<const bool*>(mask.data), extras.mask_layout, extras.mask, needed});
    launch(survey->kernel, stream,
           BlockMaskParams{extras, band, survey->tiles, survey->heads, survey->members,
                           scheduled.stationary_rows, scheduled.block_rows, needed});
  }
  return extras;
}

void launch_warp_forward(const AttentionProblem& problem, const ForwardPlan& plan,
                         const ForwardArrays& arrays, const ForwardJob& job, runtime::Stream stream) {
  const i64 page_size = problem.extras.page_size;
  const Extents key_extents{int(page_size ? arrays.pages.pool_pages * page_size : problem.keys),
                            int(problem.key_heads)};
  const SplitKv split =
      plan.split ? plan.split->in(static_cast<char*>(arrays.scratch) + plan.split_offset) : SplitKv{};
  launch(plan.scheduled.kernel, stream,
         WarpForwardParams{arrays.query.data, arrays.key.data, arrays.value.data, arrays.output.data,
                           key_extents, job, arrays.pages, split, arrays.unscaled_output});
  if (plan.split) {
    launch(plan.split->merge, stream,
           SplitKvReduceParams{arrays.output.data, arrays.lse, job.extras, split, int(problem.batches),
                               plan.split->column_lanes, arrays.unscaled_output});
  }
}

}  // namespace

void launch_forward(const AttentionProblem& problem, const ForwardPlan& plan, const ForwardArrays& arrays,
                    const AttentionValues& values, runtime::Stream stream) {
  const ScheduledKernel& scheduled = plan.scheduled;
  // Here a query past the length reaches only its own row, which is hidden, and must be written.
  const Side queries = query_side(problem, arrays.query, arrays.output, false),
             keys = key_side(problem, arrays.key, arrays.value);
  const ForwardJob job{
      .lse = arrays.lse,
      .schedule = scheduled.schedule,
      .band = problem.band(),
      .group = int(scheduled.schedule.heads / problem.key_heads),
      .scale = values.scale,
      .extras =
          surveyed(extras_of(problem, arrays.extras, values, arrays.lse_lo), scheduled, problem.band(),
                   arrays.extras.mask, static_cast<char*>(arrays.scratch) + kForwardBlockMaskOffset, stream),
      .query_batches = arrays.query.batches,
      .key_batches = arrays.key.batches,
      .value_batches = arrays.value.batches};
  if (plan.family == Family::kWarp) return launch_warp_forward(problem, plan, arrays, job, stream);
  u32* tile_counter = scheduled.uses_tile_counter ? static_cast<u32*>(arrays.scratch) : nullptr;
  if (tile_counter) runtime::clear_bytes(tile_counter, sizeof(u32), stream);
  launch(scheduled.kernel, stream,
         Sm90ForwardParams{.query = queries.score_map(fragment::kWarpgroupRows),
                           .key = keys.score_map(scheduled.block_rows),
                           .value = keys.value_map(scheduled.block_rows),
                           .output = queries.value_map(fragment::kWarpRows),
                           .bias = bias_map(problem, arrays.extras.bias.data, scheduled.stationary_rows),
                           .key_heads = keys.extents.heads,
                           .tile_counter = tile_counter,
                           .job = job,
                           .unscaled_output = arrays.unscaled_output});
}

void launch_backward(const AttentionProblem& problem, const BackwardPlan& plan, const BackwardArrays& arrays,
                     const GradientArrays& gradients, const AttentionValues& values, runtime::Stream stream) {
  char* memory = static_cast<char*>(arrays.scratch);
  const BackwardScratch scratch{
      .header = reinterpret_cast<BackwardScratch::Header*>(memory),
      .all_semaphores = reinterpret_cast<u32*>(memory + sizeof(BackwardScratch::Header)),
      .all_statistics = reinterpret_cast<float*>(memory + plan.buffers.statistics_offset),
      .all_dq_accum = reinterpret_cast<float*>(memory + plan.buffers.dq_accum_offset),
      .heads = int(problem.query_heads),
      .padded_queries = plan.padded_queries};
  runtime::clear_bytes(scratch.header, plan.buffers.statistics_offset, stream);
  launch(plan.prepare, stream,
         PrepareParams{.output = arrays.output.data,
                       .output_gradient = arrays.output_gradient.data,
                       .output_batches = arrays.output.batches,
                       .output_gradient_batches = arrays.output_gradient.batches,
                       .lse = arrays.lse,
                       .lse_gradient = arrays.lse_gradient,
                       .scratch = scratch,
                       .queries = int(problem.queries),
                       .kept_scale = values.kept_scale,
                       .key_flags = arrays.key_flags,
                       .flag_count = arrays.key_flags ? int(problem.batches * problem.key_heads) : 0});

  const Side queries = query_side(problem, arrays.query, arrays.output_gradient, problem.extras.bounds),
             keys = key_side(problem, arrays.key, arrays.value);
  Extras extras = extras_of(problem, arrays.extras, values, arrays.lse_lo);
  if (problem.extras.bias_gradient) {
    extras.bias_gradient = static_cast<float*>(gradients.bias.data);
    extras.bias_gradient_layout = layout_of(gradients.bias_shape, gradients.bias);
    runtime::clear_bytes(extras.bias_gradient, gradients.bias_shape.size() * sizeof(float), stream);
  }
  for (const Tables::Table& table : extras.tables.of) {
    const i64 values = extras.tables.gradient_batches.batches() * table.copies * table.size;
    if (table.gradient) runtime::clear_bytes(table.gradient, values * sizeof(float), stream);
  }
  u32* tile_counter = scratch.header->tile_counters;
  for (const auto& [pass, scheduled] : plan.passes) {
    const Side &held = pass.kv_stationary() ? keys : queries, &walked = pass.kv_stationary() ? queries : keys;
    const Band band = pass.kv_stationary() ? problem.band().transposed() : problem.band();
    const u32* needed =
        problem.backward_features(pass).key_flags ? &scratch.header->has_flagged_head : nullptr;
    const BackwardJob job{.qk_gradient = pass.kv_stationary() ? gradients.key : gradients.query,
                          .value_gradient = gradients.value,
                          .scratch = scratch,
                          .schedule = scheduled.schedule,
                          .band = band,
                          .group = problem.group(),
                          .splits = plan.buffers.splits,
                          .scale = values.scale,
                          .lse = arrays.lse,
                          .extras = surveyed(extras, scheduled, band, arrays.extras.mask,
                                             memory + plan.buffers.block_mask_offset, stream, needed),
                          .stationary_batches = held.batches(),
                          .streamed_batches = walked.batches(),
                          .key_centers = arrays.key_centers,
                          .key_flags = arrays.key_flags,
                          .key_heads = int(problem.key_heads),
                          .lse_gradient = arrays.lse_gradient};
    if (plan.family == Family::kWarp) {
      launch(scheduled.kernel, stream,
             WarpBackwardParams{held.score.data, held.value.data, walked.score.data, walked.value.data,
                                held.extents, walked.extents, job});
    } else {
      launch(scheduled.kernel, stream,
             Sm90BackwardParams{
                 .stationary_qk = held.score_map(scheduled.stationary_rows),
                 .stationary_vdo = held.value_map(scheduled.stationary_rows),
                 .streamed_qk = walked.score_map(scheduled.block_rows),
                 .streamed_vdo = walked.value_map(scheduled.block_rows),
                 .bias = bias_map(problem, arrays.extras.bias.data,
                                  pass.kv_stationary() ? scheduled.block_rows : scheduled.stationary_rows),
                 .stationary_heads = held.extents.heads,
                 .streamed_heads = walked.extents.heads,
                 .tile_counter = scheduled.uses_tile_counter ? tile_counter++ : nullptr,
                 .job = job});
    }
  }

  if (plan.finish) {
    launch(*plan.finish, stream,
           FinishParams{.query_gradient = static_cast<u16*>(gradients.query),
                        .scratch = scratch,
                        .queries = int(problem.queries),
                        .batches = int(problem.batches),
                        .scale = values.scale * (problem.extras.centers_keys ? 2 : 1),  // See KeyCenter.
                        .scales = arrays.extras.scales});
  }
}

}  // namespace fmha
