#include "ffi/product.h"

#include "ffi/launch.h"
#include "ffi/product_launch.h"

namespace fmha {

struct ProductOptions {
  int64_t bits, block_size, skew;
  bool transposed;
  std::string_view forced;
};

}  // namespace fmha

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(fmha::ProductOptions, StructMember<int64_t>("bits"),
                                      StructMember<int64_t>("block_size"), StructMember<int64_t>("skew"),
                                      StructMember<bool>("transposed"),
                                      StructMember<std::string_view>("forced"));

namespace fmha {
namespace {

Matrices matrices_of(const Buffer& buffer) {
  if (buffer.element_count() == 0) return {};
  const auto dims = buffer.dimensions();
  if (dims.size() != 3) throw std::invalid_argument("the product's operands need 3 dims");
  return {buffer.untyped_data(), dims[0], dims[1], dims[2]};
}

// The kernels read within these shapes, so no other mistake in them can take a read out of bounds.
void check_arrays(const ProductProblem& problem, const ProductArrays& arrays) {
  const auto fits = [&](const Matrices& array, i64 columns) {
    return !array.data ||
           ((array.batches == 1 || array.batches == problem.batches) && array.columns == columns);
  };
  const i64 width = arrays.codes.columns;
  if (!arrays.codes.data || !arrays.scales.data || !fits(arrays.x, problem.depth) ||
      !fits(arrays.codes, width) || !fits(arrays.scales, width) || !fits(arrays.offsets, width) ||
      !fits(arrays.table, 1 << problem.bits) || !fits(arrays.bias, problem.results) ||
      arrays.x.rows != problem.tokens || width % 16 || problem.depth % 8) {
    throw std::invalid_argument("the shapes of the product's operands do not agree");
  }
}

// Each operand is [batch or 1, rows, columns], or empty if it is absent.
template <bool kRun>
ffi::Error product(runtime::Stream stream, Buffer x, Buffer codes, Buffer scales, Buffer offsets,
                   Buffer table, Buffer bias, ffi::RemainingArgs, Result y, Result scratch,
                   ProductOptions options) {
  return guarded([&] {
    const Matrices results = matrices_of(*y);
    const ProductProblem problem{.dtype = dtype_of(x),
                                 .batches = results.batches,
                                 .tokens = results.rows,
                                 .depth = matrices_of(x).columns,
                                 .results = results.columns,
                                 .bits = int(options.bits),
                                 .has_table = table.element_count() > 0,
                                 .has_offsets = offsets.element_count() > 0,
                                 .scale_dtype = dtype_of(scales),
                                 .block_size = options.block_size,
                                 .skew = options.skew,
                                 .transposed = options.transposed,
                                 .forced = std::string(options.forced)};
    const ProductPlan& plan = planned(problem, plan_product);
    if constexpr (!kRun) return;

    for (const Buffer& buffer : {x, codes, scales, offsets}) {
      if (buffer.element_count()) aligned_data(buffer);
    }
    if (plan.sum_parts) require_bytes(*scratch, product_scratch_bytes(problem), "scratch");
    const ProductArrays arrays{
        matrices_of(x),       matrices_of(codes), matrices_of(scales),
        matrices_of(offsets), matrices_of(table), matrices_of(bias),
        dtype_of(bias),       aligned_data(*y),   plan.sum_parts ? aligned_data(*scratch) : nullptr};
    check_arrays(problem, arrays);
    launch_product(problem, plan, arrays, stream);
  });
}

// Further operands are ignored, as in attention's handlers.
template <ffi::ExecutionStage kStage>
auto bind_product() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<runtime::Stream>>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .RemainingArgs()
      .template Ret<Buffer>()
      .template Ret<Buffer>()
      .template Attrs<ProductOptions>();
}

XLA_FFI_DEFINE_HANDLER(kLoadProduct, product<false>, bind_product<kInitialize>());
XLA_FFI_DEFINE_HANDLER(kRunProduct, product<true>, bind_product<kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers quantized_product_handlers() { return {kLoadProduct, kRunProduct}; }

}  // namespace fmha
