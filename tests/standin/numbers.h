// Number formats narrower than float32, from their definitions.
#pragma once

#include "base/base.h"

namespace standin {

// To the nearest; a tie goes to the even one.
fmha::u16 narrow(float x, fmha::DType type);
float widen(fmha::u16 bits, fmha::DType type);

// To the nearest; a tie goes away from zero.
fmha::u32 round_to_tf32(float x, bool ties_to_even);

}  // namespace standin
