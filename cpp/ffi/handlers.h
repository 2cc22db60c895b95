// XLA's entry points.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace fmha {

// XLA runs both stages on every call. The first may block; the second may be captured in a CUDA graph.
struct Handlers {
  XLA_FFI_Handler *initialize, *execute;
};

Handlers attention_forward_handlers();
Handlers attention_backward_handlers();
Handlers quantized_product_handlers();
Handlers dense_product_handlers();

}  // namespace fmha
