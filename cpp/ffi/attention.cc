#include "ffi/attention.h"

#include "ffi/attention_launch.h"
#include "ffi/launch.h"

namespace fmha {

// The attributes of both calls. A softcap or a dropout threshold is zero where there is none.
struct AttentionOptions {
  float scale, softcap, kept_scale;
  int64_t dropout_threshold, mask_repeats, bias_repeats, window_left, window_right;
  bool causal, reproducible, full_precision;
  std::string_view forced;

  AttentionValues values() const {
    return {scale, softcap, kept_scale, dropout_threshold, mask_repeats, bias_repeats};
  }
};

}  // namespace fmha

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    fmha::AttentionOptions, StructMember<float>("scale"), StructMember<float>("softcap"),
    StructMember<float>("kept_scale"), StructMember<int64_t>("dropout_threshold"),
    StructMember<int64_t>("mask_repeats"), StructMember<int64_t>("bias_repeats"),
    StructMember<int64_t>("window_left"), StructMember<int64_t>("window_right"), StructMember<bool>("causal"),
    StructMember<bool>("reproducible"), StructMember<bool>("full_precision"),
    StructMember<std::string_view>("forced"));

namespace fmha {
namespace {

// The operands that both calls start with. One that is absent is empty.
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
  kSharedOperands
};
enum BackwardOperand { kOutput = kSharedOperands, kResidual, kRemainder, kOutputGradient, kResidualGradient };

// Further operands are ignored. A caller can alias them to the results, to choose what that memory holds
// beforehand.
class Operands {
 public:
  explicit Operands(ffi::RemainingArgs all) : all_(all) {}

  Buffer operator[](int index) const {
    const auto buffer = all_.get<Buffer>(index);
    if (!buffer.has_value()) throw std::invalid_argument("attention lacks operand " + std::to_string(index));
    return *buffer;
  }
  bool has(int index) const { return (*this)[index].element_count() > 0; }

  // Null if it is absent.
  template <class T>
  T* data(int index, i64 count) const {
    if (!has(index)) return nullptr;
    require_bytes((*this)[index], count * sizeof(T), "an operand of attention");
    return static_cast<T*>((*this)[index].untyped_data());
  }

 private:
  ffi::RemainingArgs all_;
};

// [..., rows, heads, columns], with the leading dims as one.
runtime::ArrayShape shape_of(const Buffer& buffer) {
  const auto dims = buffer.dimensions();
  if (dims.size() < 3) throw std::invalid_argument("attention's operands need at least 3 dims");
  i64 batches = 1;
  for (const i64 size : dims.first(dims.size() - 3)) batches *= size;
  const auto last = dims.last(3);
  return {batches, last[0], last[1], last[2]};
}

PairShape pair_shape_of(const Buffer& buffer) {
  if (buffer.element_count() == 0) return {};
  const auto [batches, heads, queries, keys] = shape_of(buffer);
  return {batches, heads, queries, keys};
}

AttentionProblem problem_of(const Operands& operands, const AttentionOptions& options, bool bias_gradient) {
  const runtime::ArrayShape q = shape_of(operands[kQuery]), v = shape_of(operands[kValue]);
  return {.dtype = dtype_of(operands[kQuery]),
          .batches = q.batches,
          .queries = q.rows,
          .keys = v.rows,
          .query_heads = q.heads,
          .key_heads = v.heads,
          .head_dim = q.columns,
          .value_dim = v.columns,
          .causal = options.causal,
          .reproducible = options.reproducible,
          .full_precision = options.full_precision,
          .forced = std::string(options.forced),
          .extras = {.window_left = options.window_left,
                     .window_right = options.window_right,
                     .bounds = operands.has(kBounds),
                     .segments = operands.has(kQuerySegments),
                     .softcap = options.softcap != 0,
                     .alibi = operands.has(kSlopes),
                     .sinks = operands.has(kSinks),
                     .dropout = operands.has(kSeeds),
                     .mask = pair_shape_of(operands[kMask]),
                     .bias = pair_shape_of(operands[kBias]),
                     .bias_dtype = dtype_of(operands[kBias]),
                     .bias_gradient = bias_gradient}};
}

ExtraArrays extra_arrays(const Operands& operands, const AttentionProblem& problem) {
  const i64 heads = problem.batches * problem.query_heads;
  return {.bounds = operands.data<Bounds>(kBounds, problem.batches),
          .query_segments = operands.data<int>(kQuerySegments, problem.batches * problem.queries),
          .key_segments = operands.data<int>(kKeySegments, problem.batches * problem.keys),
          .mask = operands.data<bool>(kMask, problem.extras.mask.size()),
          .bias = operands.has(kBias) ? aligned_data(operands[kBias]) : nullptr,
          .slopes = operands.data<float>(kSlopes, heads),
          .sinks = operands.data<float>(kSinks, heads),
          .seeds = operands.data<u32>(kSeeds, 2 * heads)};
}

template <bool kRun>
ffi::Error forward(runtime::Stream stream, ffi::RemainingArgs arguments, Result output,
                   ffi::Result<Floats> residual, ffi::Result<Floats> remainder, Result scratch,
                   AttentionOptions options) {
  return guarded([&] {
    const Operands operands(arguments);
    const AttentionProblem problem = problem_of(operands, options, false);
    const ForwardPlan& plan = planned(problem, plan_forward);
    if constexpr (!kRun) return;

    require_bytes(*scratch, forward_scratch_bytes(problem), "scratch");
    const ForwardArrays arrays{.query = aligned_data(operands[kQuery]),
                               .key = aligned_data(operands[kKey]),
                               .value = aligned_data(operands[kValue]),
                               .extras = extra_arrays(operands, problem),
                               .output = aligned_data(*output),
                               .residual = residual->typed_data(),
                               .remainder = remainder->typed_data(),
                               .scratch = aligned_data(*scratch)};
    launch_forward(problem, plan, arrays, options.values(), stream);
  });
}

// An empty gradient of the residual stands for zeros, and an empty one of the bias is not wanted.
template <bool kRun>
ffi::Error backward(runtime::Stream stream, ffi::RemainingArgs arguments, Result query_gradient,
                    Result key_gradient, Result value_gradient, ffi::Result<Floats> bias_gradient,
                    Result scratch, AttentionOptions options) {
  return guarded([&] {
    const Operands operands(arguments);
    const AttentionProblem problem = problem_of(operands, options, bias_gradient->element_count() > 0);
    const BackwardPlan& plan = planned(problem, plan_backward);
    if constexpr (!kRun) return;

    const int parts = plan.buffers.parts;
    const i64 growth = parts > 1 ? parts * sizeof(float) / bytes_of(problem.dtype) : 1;
    const i64 rows = problem.batches * problem.queries * problem.query_heads;
    require_bytes(*key_gradient, operands[kKey].size_bytes() * growth, "the key's gradient");
    require_bytes(*value_gradient, operands[kValue].size_bytes() * growth, "the value's gradient");
    require_bytes(*scratch, plan.buffers.scratch_bytes, "scratch");
    const BackwardArrays arrays{.query = aligned_data(operands[kQuery]),
                                .key = aligned_data(operands[kKey]),
                                .value = aligned_data(operands[kValue]),
                                .extras = extra_arrays(operands, problem),
                                .output = aligned_data(operands[kOutput]),
                                .residual = operands.data<float>(kResidual, rows),
                                .remainder = operands.data<float>(kRemainder, rows),
                                .output_gradient = aligned_data(operands[kOutputGradient]),
                                .residual_gradient = operands.data<float>(kResidualGradient, rows),
                                .query_gradient = aligned_data(*query_gradient),
                                .key_gradient = aligned_data(*key_gradient),
                                .value_gradient = aligned_data(*value_gradient),
                                .bias_gradient = bias_gradient->typed_data(),
                                .scratch = aligned_data(*scratch)};
    launch_backward(problem, plan, arrays, options.values(), stream);
  });
}

template <ffi::ExecutionStage kStage>
auto bind_operands() {
  return ffi::Ffi::Bind<kStage>().template Ctx<ffi::PlatformStream<runtime::Stream>>().RemainingArgs();
}

template <ffi::ExecutionStage kStage>
auto bind_forward() {
  return bind_operands<kStage>()
      .template Ret<Buffer>()
      .template Ret<Floats>()
      .template Ret<Floats>()
      .template Ret<Buffer>()
      .template Attrs<AttentionOptions>();
}

template <ffi::ExecutionStage kStage>
auto bind_backward() {
  return bind_operands<kStage>()
      .template Ret<Buffer>()
      .template Ret<Buffer>()
      .template Ret<Buffer>()
      .template Ret<Floats>()
      .template Ret<Buffer>()
      .template Attrs<AttentionOptions>();
}

XLA_FFI_DEFINE_HANDLER(kLoadForward, forward<false>, bind_forward<kInitialize>());
XLA_FFI_DEFINE_HANDLER(kRunForward, forward<true>, bind_forward<kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kLoadBackward, backward<false>, bind_backward<kInitialize>());
XLA_FFI_DEFINE_HANDLER(kRunBackward, backward<true>, bind_backward<kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers attention_forward_handlers() { return {kLoadForward, kRunForward}; }
Handlers attention_backward_handlers() { return {kLoadBackward, kRunBackward}; }

}  // namespace fmha
