#include "host/handlers.h"

#include <stdexcept>
#include <string>

#include "attention/host/call.h"
#include "attention/host/key_center_call.h"
#include "gemm/host/dense_call.h"
#include "gemm/host/quantized_call.h"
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

std::invalid_argument malformed(std::string_view what) {
  return std::invalid_argument("the call has a missing or malformed " + std::string(what));
}

template <class T>
T decoded(ffi::ErrorOr<T> found, std::string_view what) {
  if (!found.has_value()) throw malformed(what);
  return *found;
}

template <class T>
T attribute_of(const ffi::Dictionary& attributes, std::string_view name) {
  return decoded(attributes.get<T>(name), name);
}

template <class T>
T attribute_of(const AttributeMap& attributes, std::string_view name) {
  using Held = std::conditional_t<std::is_same_v<T, std::string_view>, std::string, T>;
  const auto found = attributes.find(std::string(name));
  if (found == attributes.end() || !std::holds_alternative<Held>(found->second)) throw malformed(name);
  return std::get<Held>(found->second);
}

template <class T, class Attributes>
void read_attribute(const Attributes& attributes, std::string_view name, T& field) {
  field = attribute_of<T>(attributes, name);
}

template <class T, class Attributes>
void read_attribute(const Attributes& attributes, std::string_view name, std::optional<T>& field) {
  if (attributes.contains(std::string(name))) field = attribute_of<T>(attributes, name);
}

template <class Options, void (*kOperation)(const Call&, const Options&), class Attributes>
void operate(Call& call, const Attributes& attributes) {
  call.merge_splits(attribute_of<std::string_view>(attributes, "split_axes"));
  Options options;
  options.read([&](std::string_view name, auto& field) { read_attribute(attributes, name, field); });
  kOperation(call, options);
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
  operate<Options, kOperation>(call, attributes);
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
  return {kLoad, kRun, operate<Options, kOperation, AttributeMap>};
}

}  // namespace

std::map<std::string, Handlers> handlers_by_target() {
  return {
      {"jax_fmha_attention_forward", handlers_of<AttentionOptions, attention_forward>()},
      {"jax_fmha_attention_backward", handlers_of<AttentionOptions, attention_backward>()},
      {"jax_fmha_attention_shift_gradient", handlers_of<AttentionOptions, attention_shift_gradient>()},
      {"jax_fmha_attention_key_center", handlers_of<KeyCenterOptions, attention_key_center>()},
      {"jax_fmha_quantized_product", handlers_of<ProductOptions, quantized_product>()},
      {"jax_fmha_dense_product", handlers_of<DenseOptions, dense_product>()},
  };
}

std::vector<KernelPlan> kernels_of_call(const std::string& target, std::vector<Array> operands,
                                        std::vector<Array> results, const AttributeMap& attributes,
                                        const Device& device) {
  const std::map<std::string, Handlers> handlers = handlers_by_target();
  if (!handlers.contains(target)) throw std::invalid_argument("this release has no handler " + target);
  DryRun dry_run{device};
  Call call{std::move(operands), std::move(results), nullptr, true, &dry_run};
  handlers.at(target).without_xla(call, attributes);
  return dry_run.kernels;
}

}  // namespace fmha
