// Put before a kernel's source, so that a host compiler takes it.
#pragma once

// Declared here because <math.h> would take a third of each compilation.
extern "C" {
using Unary = float(float) noexcept;
using Binary = float(float, float) noexcept;
Unary acosf, acoshf, asinf, asinhf, atanf, atanhf, cbrtf, ceilf, cosf, coshf, erff, erfcf, expf, exp2f,
    expm1f, fabsf, floorf, logf, log1pf, log2f, rintf, roundf, sinf, sinhf, sqrtf, tanf, tanhf;
Binary atan2f, copysignf, fmaxf, fminf, fmodf, powf;
float fmaf(float, float, float) noexcept;
}

#define FMHA_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
