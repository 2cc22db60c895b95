#include "attention/host/call.h"

#include <numeric>

#include "attention/host/plan/forward.h"
#include "host/launch.h"

namespace fmha {

TensorMap Side::tensor_map(const Array& array, int box_rows, int box_heads) const {
  const int value_bytes = bytes_of(array.dtype());
  return runtime::make_tensor_map(array.data,
                                  {array.size() / (array.last(3) * array.last(2) * array.last(1)),
                                   array.last(3), array.last(2), array.last(1), array.extents()},
                                  {.rows = box_rows,
                                   .columns = swizzle::slab_columns(value_bytes),
                                   .value_bytes = value_bytes,
                                   .swizzled = true,
                                   .heads = box_heads,
                                   .rounds_to_tf32 = array.dtype() == DType::kFloat32},
                                  ragged);
}

AttentionCall::AttentionCall(Call& call)
    : attributes(call.attributes<AttentionAttributes>()),
      layout(call.attributes<HeadLayout>()),
      stream(call.stream),
      call_(call) {
  const std::span<const i64> result_batch = call.results.at(0).batch(3);
  batch_.assign(result_batch.begin(), result_batch.end());
  const auto select = [&](OperandName<kAttentionOperands> name, HeadLayout::Part part) {
    layout.select(call.operands[name.row], part);
  };
  select("query", HeadLayout::kQuery), select("key", HeadLayout::kKey), select("value", HeadLayout::kValue);
  select("output", HeadLayout::kWhole), select("d_output", HeadLayout::kWhole);
  require(!attributes.page_size || layout == HeadLayout{}, "pages have only the default layout");

  const AttentionCall& self = *this;
  const Array &query = self["query"], &value = self["value"];
  const bool flat = self["query_starts"].present();
  if (flat) {
    require(!batch_.empty() && batch_.back() == 1 && query.last(4) == 1,
            "a flat batch's examples share their rows");
    batch_.back() = self["query_starts"].last(1);
  }
  int64_t latent_dim = 0;
  call.read("value_dim", &latent_dim);
  require(attributes.page_size >= 0 && attributes.page_size <= kMaxLength, "the page size is out of range");
  const i64 keys = attributes.page_size ? self["page_table"].last(1) * attributes.page_size : value.last(3);
  call.check_operands(kAttentionOperands, batch_, {{'S', keys}});
  problem = {.dtype = query.dtype(),
             .batches = std::accumulate(batch_.begin(), batch_.end(), i64(1), std::multiplies()),
             .queries = query.last(3),
             .keys = keys,
             .query_heads = query.last(2),
             .key_heads = value.last(2),
             .head_dim = query.last(1),
             .value_dim = latent_dim ? latent_dim : value.last(1),
             .window_left = attributes.window_left,
             .window_right = attributes.window_right,
             .kv = {self["key"].dtype(), value.dtype(), int(attributes.page_size), latent_dim != 0},
             .flat_examples = flat ? batch_.back() : 0,
             .fused_qkv = layout.qkv_key_heads != 0,
             .causal = attributes.causal,
             .reproducible = attributes.reproducible,
             .full_precision = attributes.full_precision,
             .forced = std::string(attributes.forced),
             .features = features(),
             .mask = pair_shape(self["mask"]),
             .mods = {std::string(attributes.score_mod), std::string(attributes.score_slope),
                      std::string(attributes.table_gradients), std::string(attributes.mask_mod)},
             .misaligned = call.misaligned(
                 {&query, &self["key"], &value, &self["output"], &self["d_output"], &self["key_center"]},
                 {&bias(0), &bias(1), &bias(2), &bias(3), &self["seeds"]}),
             .scratch_bytes = call.results.back().bytes()};
  problem.features.mods = problem.mods.features();

  int runs = 0;
  for (const Array* array : {&query, &self["key"], &value, &self["output"], &self["d_output"]}) {
    const BatchMap batches = batches_of(*array);
    problem.features.sharing.operands |= array->present() && batches.batches() < problem.batches;
    runs = greatest(runs, batches.run_count());
  }
  if (problem.features.sharing.operands) problem.features.sharing.runs = runs;
  problem.allow(batches_of(self["mask"]));
  for (int i = 0; i < BiasFeatures::kMost; ++i) problem.allow(batches_of(bias(i)));
  for (int i = 0; i < Tables::kMost; ++i) problem.allow(batches_of(table(i), 1));
}

Features AttentionCall::features() const {
  const AttentionCall& self = *this;
  BiasFeatures biases{};
  for (int i = 0; i < BiasFeatures::kMost; ++i) {
    if (!bias(i).present()) continue;
    require(biases.count() == i, "a bias is given without the one before it");
    biases.of[i] = bias_format(pair_shape(bias(i)), bias(i).dtype());
  }
  return {.bounds = self["bounds"].present(),
          .traced_window = self["window"].present(),
          .segments = self["query_segments"].present(),
          .mask = self["mask"].present(),
          .softcap = attributes.softcap != 0,
          .alibi = self["slopes"].present(),
          .sinks = self["sinks"].present(),
          .dropout = self["seeds"].present(),
          .traced_scale = self["scale"].present(),
          .centers_keys = self["key_center"].present(),
          .key_flags = self["key_flags"].present(),
          .flat = self["query_starts"].present(),
          .key_scale = self["key_scale"].present(),
          .value_scale = self["value_scale"].present(),
          .bias = biases};
}

Extras AttentionCall::extras() const {
  const AttentionCall& self = *this;
  Extras extras{.queries = int(problem.queries),
                .keys = int(problem.keys),
                .heads = int(problem.query_heads),
                .bounds = self["bounds"].as<Bounds>(),
                .query_segments = self["query_segments"].as<int>(),
                .key_segments = self["key_segments"].as<int>(),
                .mask_layout = layout_of(self["mask"]),
                .slopes = self["slopes"].as<float>(),
                .sinks = self["sinks"].as<float>(),
                .seeds = self["seeds"].as<u32>(),
                .softcap = attributes.softcap,
                .dropout_threshold = u32(attributes.dropout_threshold),
                .kept_scale = attributes.kept_scale,
                .origins = self["origins"].as<Origin>(),
                .scales = self["scale"].as<float>(),
                .windows = self["window"].as<Window>(),
                .key_scales = self["key_scale"].as<float>(),
                .value_scales = self["value_scale"].as<float>(),
                .flat_examples = int(problem.flat_examples)};
  for (int i = 0; i < problem.features.bias.count(); ++i)
    extras.biases[i] = {.values = bias(i).data, .layout = layout_of(bias(i))};
  for (int i = 0; i < Tables::kMost && table(i).present(); ++i)
    extras.tables.of[i] = {table(i).data, nullptr, int(table(i).last(1)), 0, batches_of(table(i), 1)};
  return extras;
}

Lengths AttentionCall::lengths() const {
  const AttentionCall& self = *this;
  return {call_.results[0].batch_size(3), self["query"].last_size(3),
          attributes.page_size ? self["page_table"].last_size(1) * attributes.page_size
                               : self["key"].last_size(3),
          self["mask"].present() ? self["mask"].batch_size(3) : 0,
          problem.features.flat ? self["query_starts"].last_size(1) : 0};
}

BatchMap AttentionCall::batches_of(const Array& array, int own_dims) const {
  return array.present() ? batch_map(array.batch(own_dims), batch_) : BatchMap{};
}

PairShape AttentionCall::pair_shape(const Array& array) const {
  if (!array.present()) return {};
  return {batches_of(array).batches(), array.last(3), array.last(2), array.last(1)};
}

PairLayout AttentionCall::layout_of(const Array& array) const {
  const PairShape shape = pair_shape(array);
  return {batches_of(array), int(shape.heads), shape.queries > 1 ? int(shape.keys) : 0, shape.keys > 1,
          shape.queries * shape.keys};
}

Side AttentionCall::query_side(const Array& vdo, bool ragged) const {
  const Array& query = (*this)["query"];
  return {query, vdo, {batches_of(query), batches_of(vdo)}, ragged};
}

Side AttentionCall::key_side() const {
  const Array &key = (*this)["key"], &value = (*this)["value"];
  return {key, value, {batches_of(key), batches_of(value)}, problem.features.bounds && !problem.kv.page_size};
}

// Each [query, key] matrix of the staged bias is a batch of the map.
TensorMap AttentionCall::bias_map(int box_queries) const {
  if (!problem.may_stage_bias()) return {};
  const Array& staged = bias(problem.features.bias.stageable());
  const PairShape shape = pair_shape(staged);
  return runtime::make_tensor_map(staged.data, {shape.batches * shape.heads, shape.queries, 1, shape.keys},
                                  {box_queries, swizzle::kSlabColumns, 2, true}, false);
}

ForwardJob AttentionCall::forward_job(const ScheduledKernel& scheduled, const Side& queries, float* lse,
                                      const Extras& extras, char* scratch) const {
  const Side keys = key_side();
  u32* tile_counter = scheduled.uses_tile_counter ? reinterpret_cast<u32*>(scratch) : nullptr;
  if (tile_counter && !scheduled.block_mask) runtime::clear_bytes(tile_counter, sizeof(u32), stream);
  return {.lse = lse,
          .schedule = scheduled.schedule,
          .tile_counter = tile_counter,
          .band = problem.band(),
          .group = int(scheduled.schedule.heads / problem.key_heads),
          .scale = attributes.scale,
          .extras = with_block_mask(extras, scheduled, problem.band(), scratch + kForwardBlockMaskOffset,
                                    nullptr, tile_counter),
          .query_batches = queries.batches.qk,
          .key_batches = keys.batches.qk,
          .value_batches = keys.batches.vdo,
          .query_extents = queries.qk.extents(),
          .key_extents = keys.qk.extents(),
          .output_extents = queries.vdo.extents()};
}

Extras AttentionCall::with_block_mask(Extras extras, const ScheduledKernel& kernel, const Band& band,
                                      char* memory, const u32* needed, u32* tile_counter) const {
  const std::optional<BlockMaskPlan>& plan = kernel.block_mask;
  if (!plan) return extras;
  extras.mask = plan->bits, extras.block_mask = plan->lists;
  extras.mask.words = reinterpret_cast<u32*>(memory);
  extras.block_mask.words = reinterpret_cast<int*>(memory + plan->lists_offset);
  if (plan->pack_mask) {
    launch(*plan->pack_mask, stream,
           PackMaskParams{(*this)["mask"].as<bool>(), extras.mask_layout, extras.mask, needed});
  }
  if (!plan->kernel) return extras;
  launch(*plan->kernel, stream,
         BlockMaskParams{extras, band, plan->tiles, plan->heads, plan->heads_per_list, kernel.stationary_rows,
                         kernel.block_rows, needed, tile_counter});
  if (plan->rank_tiles)
    launch(*plan->rank_tiles, stream, RankTilesParams{extras.block_mask, plan->tiles, plan->heads});
  return extras;
}

}  // namespace fmha
