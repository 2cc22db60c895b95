// XLA's entry points for attention. jax_fmha/_attention/cuda.py makes the calls.
#pragma once

#include "ffi/call.h"

namespace fmha {

Handlers attention_forward_handlers();
Handlers attention_backward_handlers();

}  // namespace fmha
