// The only file that knows of XLA.
#include "host/operations.h"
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

template <class Buffer>
Buffer decoded(ffi::ErrorOr<Buffer> found) {
  if (!found.has_value()) throw std::invalid_argument("the call has a malformed operand or result");
  return *found;
}

// No exception may cross into XLA.
template <size_t kOperation, bool kOnlyLoads>
ffi::Error handle(runtime::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) try {
  const auto read_attribute = [&](std::string_view name, AttributeField field) {
    const auto read = [&]<class T>(T* value) {
      const ffi::ErrorOr<T> found = attributes.get<T>(name);
      if (found.has_value()) *value = *found;
      return found.has_value();
    };
    // Most names differ in length, which makes this quicker than the binary search in `contains`.
    for (const std::string_view given : attributes) {
      if (given == name) return std::visit(read, field);
    }
    return true;
  };
  Call call{{}, {}, read_attribute, stream, kOnlyLoads};
  call.operands.reserve(operands.size()), call.results.reserve(results.size());
  for (size_t i = 0; i < operands.size(); ++i)
    call.operands.push_back(array_of(decoded(operands.get<ffi::AnyBuffer>(i))));
  for (size_t i = 0; i < results.size(); ++i)
    call.results.push_back(array_of(*decoded(results.get<ffi::AnyBuffer>(i))));
  kOperations[kOperation]->run(std::move(call));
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

template <size_t kOperation>
Handlers handlers_of() {
  constexpr auto load = handle<kOperation, true>, run = handle<kOperation, false>;
  XLA_FFI_DEFINE_HANDLER(kLoad, load, binding<ffi::ExecutionStage::kInitialize>());
  XLA_FFI_DEFINE_HANDLER(kRun, run, binding<ffi::ExecutionStage::kExecute>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {reinterpret_cast<void*>(kLoad), reinterpret_cast<void*>(kRun)};
}

}  // namespace

std::map<std::string, Handlers> handlers_by_target() {
  return []<size_t... kAll>(std::index_sequence<kAll...>) {
    return std::map<std::string, Handlers>{{kOperations[kAll]->target, handlers_of<kAll>()}...};
  }(std::make_index_sequence<std::size(kOperations)>());
}

}  // namespace fmha
