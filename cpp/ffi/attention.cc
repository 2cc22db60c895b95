#include "ffi/attention.h"

#include "plan/backward.h"
#include "plan/forward.h"

namespace fmha {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;
using Floats = ffi::Buffer<ffi::F32>;

// [..., rows, heads, columns], with the leading dims as one.
runtime::ArrayShape shape_of(const Buffer& buffer) {
  const auto dims = buffer.dimensions();
  if (dims.size() < 3) throw std::invalid_argument("attention's operands need at least 3 dims");
  i64 batches = 1;
  for (const i64 size : dims.first(dims.size() - 3)) batches *= size;
  const auto last = dims.last(3);
  return {batches, last[0], last[1], last[2]};
}

DType dtype_of(const Buffer& buffer) {
  if (buffer.element_type() == ffi::F16) return DType::kFloat16;
  if (buffer.element_type() == ffi::BF16) return DType::kBFloat16;
  throw std::invalid_argument("the CUDA kernels take float16 and bfloat16");
}

AttentionProblem problem_of(const Buffer& query, const Buffer& value, bool causal, bool reproducible) {
  const runtime::ArrayShape q = shape_of(query), v = shape_of(value);
  return {.dtype = dtype_of(query),
          .batches = q.batches,
          .queries = q.rows,
          .keys = v.rows,
          .query_heads = q.heads,
          .key_heads = v.heads,
          .head_dim = q.columns,
          .value_dim = v.columns,
          .causal = causal,
          .reproducible = reproducible};
}

TensorMap tensor_map(const Buffer& buffer, int box_rows) {
  return runtime::make_tensor_map(aligned_data(buffer), shape_of(buffer), box_rows);
}

template <bool kExecute>
ffi::Error forward(runtime::Stream stream, Buffer query, Buffer key, Buffer value, ffi::RemainingArgs,
                   Result output, ffi::Result<Floats> residual, Result scratch, float scale, bool causal) {
  return guarded([&] {
    const AttentionProblem problem = problem_of(query, value, causal, false);
    const ForwardPlan plan = plan_forward(problem, runtime::current_device());
    if constexpr (!kExecute) return void(load(plan.kernel));

    require_bytes(*scratch, kForwardScratchBytes, "scratch");
    u32* tickets = plan.order.draws_tickets ? aligned_data<u32>(*scratch) : nullptr;
    if (tickets) runtime::clear_word(tickets, stream);
    launch(plan.kernel, stream,
           ForwardParams{.query = tensor_map(query, fragment::kWarpgroupRows),
                         .key = tensor_map(key, plan.config.block_keys),
                         .value = tensor_map(value, plan.config.block_keys),
                         .output = tensor_map(*output, fragment::kWarpRows),
                         .residual = residual->typed_data(),
                         .tickets = tickets,
                         .schedule = plan.order.schedule,
                         .band = problem.band(),
                         .group = problem.group(),
                         .scale = scale});
  });
}

// An empty `residual_gradient` stands for zeros.
template <bool kExecute>
ffi::Error backward(runtime::Stream stream, Buffer query, Buffer key, Buffer value, Buffer output,
                    Floats residual, Buffer output_gradient, Floats residual_gradient, ffi::RemainingArgs,
                    Result query_gradient, Result key_gradient, Result value_gradient, Result scratch_buffer,
                    float scale, bool causal, bool reproducible) {
  return guarded([&] {
    const AttentionProblem problem = problem_of(query, value, causal, reproducible);
    const BackwardPlan plan = plan_backward(problem, runtime::current_device());
    if constexpr (!kExecute) {
      for (const KernelPlan& kernel : plan.kernels()) load(kernel);
      return;
    }

    const BackwardBuffers& buffers = plan.buffers;
    const i64 growth = buffers.parts > 1 ? buffers.parts * sizeof(float) / sizeof(u16) : 1;
    require_bytes(*key_gradient, key.size_bytes() * growth, "the key's gradient");
    require_bytes(*value_gradient, value.size_bytes() * growth, "the value's gradient");
    require_bytes(*scratch_buffer, buffers.scratch_bytes, "scratch");
    char* memory = aligned_data<char>(*scratch_buffer);
    const BackwardScratch scratch{
        .counters = reinterpret_cast<u32*>(memory),
        .all_statistics = reinterpret_cast<float*>(memory + buffers.statistics_offset),
        .all_query_sums = reinterpret_cast<float*>(memory + buffers.query_sums_offset),
        .heads = int(problem.query_heads),
        .padded_queries = buffers.padded_queries};

    launch(plan.prepare, stream,
           PrepareParams{.output = aligned_data<u16>(output),
                         .output_gradient = aligned_data<u16>(output_gradient),
                         .residual = residual.typed_data(),
                         .residual_gradient =
                             residual_gradient.element_count() ? residual_gradient.typed_data() : nullptr,
                         .scratch = scratch,
                         .queries = int(problem.queries)});

    u32* counter = scratch.counters;
    for (const BackwardPass& pass : plan.passes) {
      const bool keys = pass.config.holds_keys();
      launch(
          pass.kernel, stream,
          BackwardParams{.held_score = tensor_map(keys ? key : query, BackwardConfig::kHeldRows),
                         .held_value = tensor_map(keys ? value : output_gradient, BackwardConfig::kHeldRows),
                         .walked_score = tensor_map(keys ? query : key, pass.config.block_rows),
                         .walked_value = tensor_map(keys ? output_gradient : value, pass.config.block_rows),
                         .held_score_gradient = aligned_data(keys ? *key_gradient : *query_gradient),
                         .value_gradient = aligned_data(*value_gradient),
                         .scratch = scratch,
                         .tickets = pass.order.draws_tickets ? counter++ : nullptr,
                         .schedule = pass.order.schedule,
                         .band = keys ? problem.band().transposed() : problem.band(),
                         .group = problem.group(),
                         .parts = buffers.parts,
                         .scale = scale});
    }

    if (plan.finish) {
      launch(*plan.finish, stream,
             FinishParams{.query_gradient = aligned_data<u16>(*query_gradient),
                          .scratch = scratch,
                          .queries = int(problem.queries),
                          .batches = int(problem.batches),
                          .scale = scale});
    }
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
      .template Attr<float>("scale")
      .template Attr<bool>("causal");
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
      .template Attr<float>("scale")
      .template Attr<bool>("causal")
      .template Attr<bool>("reproducible");
}

constexpr auto kInitialize = ffi::ExecutionStage::kInitialize, kExecute = ffi::ExecutionStage::kExecute;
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
