// What every handler does: check buffers, and report errors to XLA.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/base.h"
#include "xla/ffi/api/ffi.h"

namespace fmha {

namespace ffi = xla::ffi;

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

inline void require_bytes(const ffi::AnyBuffer& buffer, i64 bytes, const char* name) {
  if (i64(buffer.size_bytes()) < bytes) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(buffer.size_bytes()) +
                                " bytes, but needs " + std::to_string(bytes));
  }
}

// An operand can be a slice of a larger buffer. Kernels use the widest accesses that the length of a row
// allows.
inline void* aligned_data(const ffi::AnyBuffer& buffer) {
  const int alignment =
      access_bytes(int(buffer.dimensions().back() % 16 + 16) * ffi::ByteWidth(buffer.element_type()));
  if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment != 0) {
    throw std::invalid_argument("a buffer is not aligned to " + std::to_string(alignment) + " bytes");
  }
  return buffer.untyped_data();
}

}  // namespace fmha
