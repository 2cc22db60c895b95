// XLA's entry points for the quantized product. jax_fmha/_quantized/cuda.py makes the calls.
#pragma once

#include "ffi/call.h"

namespace fmha {

Handlers quantized_product_handlers();

}  // namespace fmha
