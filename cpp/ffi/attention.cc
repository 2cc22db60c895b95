#include "ffi/attention.h"

#include "ffi/attention_launch.h"
#include "ffi/launch.h"

namespace fmha {

// The attributes of both calls.
struct AttentionOptions {
  float scale;
  bool causal, reproducible, full_precision;
  std::string_view forced;
};

}  // namespace fmha

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(fmha::AttentionOptions, StructMember<float>("scale"),
                                      StructMember<bool>("causal"), StructMember<bool>("reproducible"),
                                      StructMember<bool>("full_precision"),
                                      StructMember<std::string_view>("forced"));

namespace fmha {
namespace {

// [..., rows, heads, columns], with the leading dims as one.
runtime::ArrayShape shape_of(const Buffer& buffer) {
  const auto dims = buffer.dimensions();
  if (dims.size() < 3) throw std::invalid_argument("attention's operands need at least 3 dims");
  i64 batches = 1;
  for (const i64 size : dims.first(dims.size() - 3)) batches *= size;
  const auto last = dims.last(3);
  return {batches, last[0], last[1], last[2]};
}

AttentionProblem problem_of(const Buffer& query, const Buffer& value, const AttentionOptions& options) {
  const runtime::ArrayShape q = shape_of(query), v = shape_of(value);
  return {.dtype = dtype_of(query),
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
          .forced = std::string(options.forced)};
}

template <bool kRun>
ffi::Error forward(runtime::Stream stream, Buffer query, Buffer key, Buffer value, ffi::RemainingArgs,
                   Result output, ffi::Result<Floats> residual, Result scratch, AttentionOptions options) {
  return guarded([&] {
    const AttentionProblem problem = problem_of(query, value, options);
    const ForwardPlan& plan = planned(problem, plan_forward);
    if constexpr (!kRun) return;

    require_bytes(*scratch, kForwardScratchBytes, "scratch");
    const ForwardArrays arrays{aligned_data(query),   aligned_data(key),      aligned_data(value),
                               aligned_data(*output), residual->typed_data(), aligned_data(*scratch)};
    launch_forward(problem, plan, arrays, options.scale, stream);
  });
}

// An empty `residual_gradient` stands for zeros.
template <bool kRun>
ffi::Error backward(runtime::Stream stream, Buffer query, Buffer key, Buffer value, Buffer output,
                    Floats residual, Buffer output_gradient, Floats residual_gradient, ffi::RemainingArgs,
                    Result query_gradient, Result key_gradient, Result value_gradient, Result scratch,
                    AttentionOptions options) {
  return guarded([&] {
    const AttentionProblem problem = problem_of(query, value, options);
    const BackwardPlan& plan = planned(problem, plan_backward);
    if constexpr (!kRun) return;

    const int parts = plan.buffers.parts;
    const i64 growth = parts > 1 ? parts * sizeof(float) / bytes_of(problem.dtype) : 1;
    require_bytes(*key_gradient, key.size_bytes() * growth, "the key's gradient");
    require_bytes(*value_gradient, value.size_bytes() * growth, "the value's gradient");
    require_bytes(*scratch, plan.buffers.scratch_bytes, "scratch");
    const BackwardArrays arrays{
        .query = aligned_data(query),
        .key = aligned_data(key),
        .value = aligned_data(value),
        .output = aligned_data(output),
        .residual = residual.typed_data(),
        .output_gradient = aligned_data(output_gradient),
        .residual_gradient = residual_gradient.element_count() ? residual_gradient.typed_data() : nullptr,
        .query_gradient = aligned_data(*query_gradient),
        .key_gradient = aligned_data(*key_gradient),
        .value_gradient = aligned_data(*value_gradient),
        .scratch = aligned_data(*scratch)};
    launch_backward(problem, plan, arrays, options.scale, stream);
  });
}

template <ffi::ExecutionStage kStage>
auto bind_operands() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<runtime::Stream>>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>();
}

// Further operands are ignored. A caller can alias them to the results, to choose what that memory holds
// beforehand.
template <ffi::ExecutionStage kStage>
auto bind_forward() {
  return bind_operands<kStage>()
      .RemainingArgs()
      .template Ret<Buffer>()
      .template Ret<Floats>()
      .template Ret<Buffer>()
      .template Attrs<AttentionOptions>();
}

template <ffi::ExecutionStage kStage>
auto bind_backward() {
  return bind_operands<kStage>()
      .template Arg<Buffer>()
      .template Arg<Floats>()
      .template Arg<Buffer>()
      .template Arg<Floats>()
      .RemainingArgs()
      .template Ret<Buffer>()
      .template Ret<Buffer>()
      .template Ret<Buffer>()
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
