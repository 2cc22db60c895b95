// What every handler does: check buffers, and report errors to XLA.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/base.h"
#include "xla/ffi/api/ffi.h"

namespace fmha {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;
using Floats = ffi::Buffer<ffi::F32>;

constexpr auto kInitialize = ffi::ExecutionStage::kInitialize, kExecute = ffi::ExecutionStage::kExecute;

// XLA runs both stages on every call. The first may block; the second may be captured in a CUDA graph.
struct Handlers {
  XLA_FFI_Handler *initialize, *execute;
};

// No exception may cross into XLA.
template <class Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_fmha: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_fmha: ") + error.what());
  }
}

inline DType dtype_of(const Buffer& buffer) {
  if (buffer.element_type() == ffi::F16) return DType::kFloat16;
  if (buffer.element_type() == ffi::BF16) return DType::kBFloat16;
  if (buffer.element_type() == ffi::F32) return DType::kFloat32;
  throw std::invalid_argument("the CUDA kernels take float16, bfloat16 and float32");
}

inline void require_bytes(const Buffer& buffer, i64 bytes, const char* name) {
  if (i64(buffer.size_bytes()) < bytes) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(buffer.size_bytes()) +
                                " bytes, but needs " + std::to_string(bytes));
  }
}

// An operand can be a slice of a larger buffer. Kernels use the widest accesses that the length of a row
// allows.
inline void* aligned_data(const Buffer& buffer) {
  const int alignment =
      access_bytes(int(buffer.dimensions().back() % 16 + 16) * ffi::ByteWidth(buffer.element_type()));
  if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment != 0) {
    throw std::invalid_argument("a buffer is not aligned to " + std::to_string(alignment) + " bytes");
  }
  return buffer.untyped_data();
}

}  // namespace fmha
