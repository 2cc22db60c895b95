#include "attention/host/call.h"

#include <numeric>

#include "attention/host/launch.h"
#include "host/launch.h"

namespace fmha {
namespace {

enum Operand {
  kQuery,
  kKey,
  kValue,
  kBounds,
  kQuerySegments,
  kKeySegments,
  kMask,
  kBias,
  kSlopes,
  kSinks,
  kSeeds,
  kPageTable,  // With one, the key and the value are pools.
  kOrigins,
  // The backward calls' own. An absent gradient of the residual stands for zeros.
  kOutput,  // Before dropout's scale.
  kResidual,
  kRemainder,
  kOutputGradient,
  kResidualGradient,
  kBackwardOperands
};

// The first result has the call's batch dims. The tables follow the other operands, and then come those that
// the options announce.
class AttentionCall {
 public:
  AttentionCall(const Call& call, const AttentionOptions& options, int first_table)
      : call_(call), options_(options), batch_(call.results.at(0).batch(3)) {
    require(options.tables >= 0 && options.tables <= Tables::kMost, "a call has too many tables");
    int count = first_table + options.tables;
    if (options.has_scales.value_or(false)) scales_ = call.operands.at(count++);
    if (options.has_key_centers.value_or(false)) key_centers_ = call.operands.at(count++);
    if (options.has_key_flags.value_or(false)) key_flags_ = call.operands.at(count++);
    call.require_separate_results(count);
    for (int i = 0; i < options.tables; ++i) {
      const Array& table = call.operands.at(first_table + i);
      tables_.of[i] = {table.data, nullptr, int(table.last(1)), 0, batch_map(table.batch(1), batch_)};
    }
  }

  // The gradients are [..., copy, value], all with the same batch dims. An absent one is not wanted.
  void take_table_gradients(int first_result) {
    for (int i = 0; i < options_.tables; ++i) {
      const Array& gradient = call_.results.at(first_result + i);
      if (!gradient.present()) continue;
      Tables::Table& table = tables_.of[i];
      tables_.gradient_batches = batch_map(gradient.batch(2), batch_);
      table.copies = gradient.last(2);
      table.gradient =
          gradient.holding<float>(tables_.gradient_batches.batches() * table.copies * table.size);
    }
  }

  const Array& operator[](int which) const { return call_.operands.at(which); }

  // For the arrays that examples may share. The others have every batch dim.
  SharedArray shared(const Array& array) const {
    return array.present() ? SharedArray{array.data, batch_map(array.batch(3), batch_)} : SharedArray{};
  }
  SharedArray shared(int which) const { return shared((*this)[which]); }
  SharedArray written(const Array& result) const { return {result.aligned(), shared(result).batches}; }

  PairShape pair_shape(const Array& array) const {
    if (!array.present()) return {};
    return {shared(array).batches.batches(), array.last(3), array.last(2), array.last(1)};
  }

  AttentionProblem problem(std::initializer_list<int> main_operands) const {
    const AttentionCall& self = *this;
    const Array &query = self[kQuery], &value = self[kValue];
    AttentionProblem problem{
        .dtype = query.dtype(),
        .batches = std::accumulate(batch_.begin(), batch_.end(), i64(1), std::multiplies()),
        .queries = query.last(3),
        .keys = options_.page_size ? self[kPageTable].last(1) * options_.page_size : value.last(3),
        .query_heads = query.last(2),
        .key_heads = value.last(2),
        .head_dim = query.last(1),
        .value_dim = value.last(1),
        .causal = options_.causal,
        .reproducible = options_.reproducible,
        .full_precision = options_.full_precision,
        .forced = std::string(options_.forced),
        .extras = {.window_left = options_.window_left,
                   .window_right = options_.window_right,
                   .bounds = self[kBounds].present(),
                   .segments = self[kQuerySegments].present(),
                   .softcap = options_.softcap != 0,
                   .alibi = self[kSlopes].present(),
                   .sinks = self[kSinks].present(),
                   .dropout = self[kSeeds].present(),
                   .mask = pair_shape(self[kMask]),
                   .bias = pair_shape(self[kBias]),
                   .bias_dtype = self[kBias].dtype(),
                   .page_size = options_.page_size,
                   .mods = {std::string(options_.score_mod), std::string(options_.score_slope),
                            std::string(options_.table_gradients), std::string(options_.mask_mod)},
                   .traced_scale = scales_.present(),
                   .centers_keys = key_centers_.present(),
                   .key_flags = key_flags_.present()},
        .misaligned = call_.misaligned(main_operands, {kBias, kSeeds})};
    if (!key_centers_.rows_are_aligned())
      problem.misaligned = std::max(problem.misaligned, Misaligned::kOthers);
    for (const int which : main_operands)
      problem.shares_operands |= shared(which).batches.batches() < problem.batches;
    if (problem.shares_operands) {
      for (const int which : main_operands) problem.allow(shared(which).batches);
    }
    for (const Operand which : {kMask, kBias}) problem.allow(shared(which).batches);
    for (const Tables::Table& table : tables_.of) problem.allow(table.batches);
    problem.allow(tables_.gradient_batches);
    return problem;
  }

  AttentionProblem backward_problem() const {
    require(!options_.page_size, "the backward kernels take no pages");
    return problem({kQuery, kKey, kValue, kOutput, kOutputGradient});
  }

  ExtraArrays extras(const AttentionProblem& problem) const {
    const AttentionCall& self = *this;
    const i64 heads = problem.batches * problem.query_heads;
    return {.bounds = self[kBounds].holding<Bounds>(problem.batches),
            .query_segments = self[kQuerySegments].holding<int>(problem.batches * problem.queries),
            .key_segments = self[kKeySegments].holding<int>(problem.batches * problem.keys),
            .mask = shared(kMask),
            .bias = shared(kBias),
            .slopes = self[kSlopes].holding<float>(heads),
            .sinks = self[kSinks].holding<float>(heads),
            .seeds = self[kSeeds].holding<u32>(2 * heads),
            .origins = self[kOrigins].holding<Origin>(heads),
            .tables = tables_,
            .scales = scales_.holding<float>(problem.batches)};
  }

  PageTable pages(const AttentionProblem& problem) const {
    if (!options_.page_size) return {};
    const i64 entries = (*this)[kPageTable].last(1), pool_rows = (*this)[kValue].last(3);
    require(options_.page_size <= pool_rows && pool_rows <= kMaxLength,
            "a pool must have from one page to " + std::to_string(kMaxLength) + " rows");
    return {(*this)[kPageTable].holding<int>(problem.batches * entries), int(entries),
            int(pool_rows / options_.page_size)};
  }

  BackwardArrays backward_arrays(const AttentionProblem& problem, const BackwardPlan& plan) const {
    const AttentionCall& self = *this;
    const i64 rows = problem.batches * problem.queries * problem.query_heads;
    require(!key_flags_.present() || self[kRemainder].present(), "flags need the lse's lse_lo");
    call_.results.back().require_bytes(plan.buffers.scratch_bytes);
    return {.query = shared(kQuery),
            .key = shared(kKey),
            .value = shared(kValue),
            .extras = extras(problem),
            .output = shared(kOutput),
            .lse = self[kResidual].holding<float>(rows),
            .lse_lo = self[kRemainder].holding<float>(rows),
            .output_gradient = shared(kOutputGradient),
            .lse_gradient = self[kResidualGradient].holding<float>(rows),
            .key_centers = key_centers_.holding<char>(problem.batches * problem.key_heads * problem.head_dim *
                                                      bytes_of(problem.dtype)),
            .key_flags = key_flags_.holding<bool>(problem.batches * problem.key_heads),
            .scratch = call_.results.back().aligned()};
  }

  AttentionValues values() const {
    return {options_.scale, options_.softcap, options_.kept_scale, options_.dropout_threshold};
  }

 private:
  const Call& call_;
  const AttentionOptions& options_;
  std::span<const i64> batch_;
  Tables tables_{};
  Array scales_{nullptr, 0, {}, {0}}, key_centers_ = scales_, key_flags_ = scales_;
};

}  // namespace

// With dropout, the output before its scale may come as a fourth result, ahead of the scratch memory.
void attention_forward(const Call& call, const AttentionOptions& options) {
  const AttentionCall given(call, options, kOutput);
  const Array &output = call.results.at(0), &lse = call.results.at(1), &lse_lo = call.results.at(2),
              &scratch = call.results.back();
  AttentionProblem problem = given.problem({kQuery, kKey, kValue});
  problem.forward_scratch_bytes = scratch.bytes();
  const ForwardPlan& plan = planned<plan_forward>(call, problem);
  if (call.only_loads) return;

  const i64 rows = problem.batches * problem.queries * problem.query_heads;
  scratch.require_bytes(plan.split_offset);
  const bool wants_unscaled = call.results.size() > 4;
  if (wants_unscaled) {
    require(problem.extras.dropout, "only a call with dropout has an unscaled output");
    call.results[3].require_bytes(output.bytes());
  }
  const ForwardArrays arrays{.query = given.shared(kQuery),
                             .key = given.shared(kKey),
                             .value = given.shared(kValue),
                             .pages = given.pages(problem),
                             .extras = given.extras(problem),
                             .output = given.written(output),
                             .unscaled_output = wants_unscaled ? call.results[3].aligned() : nullptr,
                             .lse = lse.holding<float>(rows),
                             .lse_lo = lse_lo.holding<float>(rows),
                             .scratch = scratch.aligned()};
  launch_forward(problem, plan, arrays, given.values(), call.stream);
}

// The key's and the value's gradients are [..., key, head, part, column]. An absent one of the bias is not
// wanted.
void attention_backward(const Call& call, const AttentionOptions& options) {
  AttentionCall given(call, options, kBackwardOperands);
  given.take_table_gradients(4);
  const Array &query_gradient = call.results.at(0), &key_gradient = call.results.at(1),
              &value_gradient = call.results.at(2), &bias_gradient = call.results.at(3);
  AttentionProblem problem = given.backward_problem();
  problem.splits = key_gradient.last(2);
  problem.extras.bias_gradient = bias_gradient.present();
  problem.allow(given.shared(bias_gradient).batches);
  const BackwardPlan& plan = planned<plan_backward>(call, problem);
  if (call.only_loads) return;

  const i64 bytes_a_column = problem.batches * problem.keys * problem.key_heads * problem.splits *
                             bytes_of(problem.splits > 1 ? DType::kFloat32 : problem.dtype);
  key_gradient.require_bytes(bytes_a_column * problem.head_dim);
  value_gradient.require_bytes(bytes_a_column * problem.value_dim);
  const GradientArrays gradients{query_gradient.aligned(), key_gradient.aligned(), value_gradient.aligned(),
                                 given.written(bias_gradient), given.pair_shape(bias_gradient)};
  launch_backward(problem, plan, given.backward_arrays(problem, plan), gradients, given.values(),
                  call.stream);
}

// The operands are those of the backward call, and the result is [..., query, head, 1], or has the three
// columns of RowSums.
void attention_shift_gradient(const Call& call, const AttentionOptions& options) {
  const AttentionCall given(call, options, kBackwardOperands);
  AttentionProblem problem = given.backward_problem();
  problem.extras.scale_gradient = call.results.at(0).last(1) > 1;
  const BackwardPlan& plan = planned<plan_shift_gradient>(call, problem);
  if (call.only_loads) return;

  const i64 rows = problem.batches * problem.queries * problem.query_heads;
  float* sums = call.results[0].holding<float>(rows * (problem.extras.scale_gradient ? 3 : 1));
  launch_backward(problem, plan, given.backward_arrays(problem, plan), {sums}, given.values(), call.stream);
}

}  // namespace fmha
