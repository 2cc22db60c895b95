// The only file that knows of XLA.
#include <bit>
#include <mutex>
#include <unordered_set>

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
  if (type == ffi::F8E4M3FN) array.known_type = DType::kFloat8E4M3;
  if (type == ffi::F8E5M2) array.known_type = DType::kFloat8E5M2;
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

// A hash of all that can choose a call's kernels.
u64 signature_of(const XLA_FFI_CallFrame& frame) {
  u64 hash = runtime::current_context_id();
  const auto add = [&](u64 word) { hash = (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15; };
  const auto add_bytes = [&](const void* first, size_t count) {
    add(std::hash<std::string_view>()({static_cast<const char*>(first), count}));
  };
  const auto add_buffers = [&](void** buffers, i64 count) {
    for (const void* one : std::span(buffers, count)) {
      const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(one);
      add(buffer.rank << 16 | buffer.dtype << 4 | uintptr_t(buffer.data) % 16);
      std::for_each_n(buffer.dims, buffer.rank, add);
    }
  };
  add_buffers(frame.args.args, frame.args.size), add_buffers(frame.rets.rets, frame.rets.size);
  for (i64 i = 0; i < frame.attrs.size; ++i) {
    add_bytes(frame.attrs.names[i]->ptr, frame.attrs.names[i]->len);
    if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[i]);
      add_bytes(text.ptr, text.len);
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
      add_bytes(scalar.value, ffi::ByteWidth(ffi::DataType(scalar.dtype)));
    }
  }
  return hash;
}

// XLA initializes each call on every dispatch, and to decode and check one takes longer than a small kernel
// runs. So calls that were seen before are skipped. After a collision, the execute stage would load the
// kernels.
template <size_t kOperation>
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  constexpr auto load = handle<kOperation, true>;
  XLA_FFI_DEFINE_HANDLER(kLoad, load, binding<ffi::ExecutionStage::kInitialize>());
  static auto& seen = *new std::unordered_set<u64>;
  static std::mutex mutex;
  if (frame->stage != XLA_FFI_ExecutionStage_INITIALIZE) return kLoad(frame);  // A query for its metadata.
  u64 signature;
  try {
    signature = signature_of(*frame);
  } catch (const std::exception&) {
    return kLoad(frame);  // It reports the driver's error.
  }
  if (const std::lock_guard lock(mutex); seen.contains(signature)) return nullptr;
  XLA_FFI_Error* error = kLoad(frame);
  if (const std::lock_guard lock(mutex); !error) seen.insert(signature);
  return error;
}

template <size_t kOperation>
Handlers handlers_of() {
  constexpr auto run = handle<kOperation, false>;
  XLA_FFI_DEFINE_HANDLER(kRun, run, binding<ffi::ExecutionStage::kExecute>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {reinterpret_cast<void*>(initialize<kOperation>), reinterpret_cast<void*>(kRun)};
}

}  // namespace

std::map<std::string, Handlers> handlers_by_target() {
  return []<size_t... kAll>(std::index_sequence<kAll...>) {
    return std::map<std::string, Handlers>{{kOperations[kAll]->target, handlers_of<kAll>()}...};
  }(std::make_index_sequence<std::size(kOperations)>());
}

}  // namespace fmha
