// What every handler does: check buffers, load and launch planned kernels, and report errors to XLA.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "plan/kernel.h"
#include "runtime/kernels.h"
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

// An operand can be a slice of a larger buffer, and TMA and vector accesses need 16-byte alignment.
template <class T = void>
T* aligned_data(const ffi::AnyBuffer& buffer) {
  if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 != 0) {
    throw std::invalid_argument("a buffer is not aligned to 16 bytes");
  }
  return static_cast<T*>(buffer.untyped_data());
}

inline runtime::Function load(const KernelPlan& kernel) {
  return runtime::get_kernel(kernel.source, kernel.architecture, kernel.name, kernel.shared_bytes);
}

template <class Params>
void launch(const KernelPlan& kernel, runtime::Stream stream, const Params& params) {
  runtime::launch(load(kernel), kernel.blocks, kernel.threads, kernel.shared_bytes, stream, &params);
}

}  // namespace fmha
