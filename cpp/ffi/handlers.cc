#include "ffi/handlers.h"

#include <stdexcept>
#include <string>

#include "ffi/attention.h"
#include "ffi/dense.h"
#include "ffi/product.h"
#include "xla/ffi/api/ffi.h"

namespace fmha {
namespace {

namespace ffi = xla::ffi;

Array array_of(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  Array array{buffer.untyped_data(),
              int(ffi::ByteWidth(type)),
              {},
              {buffer.dimensions().begin(), buffer.dimensions().end()}};
  if (type == ffi::F16) array.known_type = DType::kFloat16;
  if (type == ffi::BF16) array.known_type = DType::kBFloat16;
  if (type == ffi::F32) array.known_type = DType::kFloat32;
  if (type == ffi::F64) array.known_type = DType::kFloat64;
  if (type == ffi::S8) array.known_type = DType::kInt8;
  if (type == ffi::S32) array.known_type = DType::kInt32;
  return array;
}

template <class T>
T decoded(ffi::ErrorOr<T> found, std::string_view what) {
  if (!found.has_value())
    throw std::invalid_argument("the call has a missing or malformed " + std::string(what));
  return *found;
}

// No exception may cross into XLA.
template <class Options, void (*kOperation)(const Call&, const Options&), bool kOnlyLoads>
ffi::Error handle(runtime::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) try {
  Call call{{}, {}, stream, kOnlyLoads};
  for (size_t i = 0; i < operands.size(); ++i)
    call.operands.push_back(array_of(decoded(operands.get<ffi::AnyBuffer>(i), "operand")));
  for (size_t i = 0; i < results.size(); ++i)
    call.results.push_back(array_of(*decoded(results.get<ffi::AnyBuffer>(i), "result")));
  call.merge_splits(decoded(attributes.get<std::string_view>("split_axes"), "split_axes"));
  Options options;
  options.read(
      [&]<class T>(std::string_view name, T& field) { field = decoded(attributes.get<T>(name), name); });
  kOperation(call, options);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jax_fmha: ") + error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_fmha: ") + error.what());
}

template <ffi::ExecutionStage kStage>
auto binding() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<runtime::Stream>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

template <class Options, void (*kOperation)(const Call&, const Options&)>
Handlers handlers_of() {
  constexpr auto load = handle<Options, kOperation, true>, run = handle<Options, kOperation, false>;
  XLA_FFI_DEFINE_HANDLER(kLoad, load, binding<ffi::ExecutionStage::kInitialize>());
  XLA_FFI_DEFINE_HANDLER(kRun, run, binding<ffi::ExecutionStage::kExecute>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {kLoad, kRun};
}

}  // namespace

Handlers attention_forward_handlers() { return handlers_of<AttentionOptions, attention_forward>(); }
Handlers attention_backward_handlers() { return handlers_of<AttentionOptions, attention_backward>(); }
Handlers quantized_product_handlers() { return handlers_of<ProductOptions, quantized_product>(); }
Handlers dense_product_handlers() { return handlers_of<DenseOptions, dense_product>(); }

}  // namespace fmha
