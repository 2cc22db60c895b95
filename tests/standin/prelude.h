// Put before a kernel's source, so that a host compiler takes it.
#pragma once

// Declared here because <math.h> would take a third of each compilation.
extern "C" {
float copysignf(float, float), exp2f(float), fabsf(float), fmaf(float, float, float), fmaxf(float, float),
    log2f(float), tanhf(float);
}

#define FMHA_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
