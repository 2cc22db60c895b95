// Each family's tiling of a quantized product.
#pragma once

#include "gemm/host/quantized_problem.h"
#include "gemm/params/quantized.h"

namespace fmha {

// With one group, two stages, and a table for each lane.
QuantizedTiling plain_tiling(const QuantizedProblem& problem, int m, int k);

// Gives the tiling as many stages as fit, from two up to `most`.
void add_stages(QuantizedTiling& tiling, int most, int shared_bytes);

Sm90QuantizedConfig sm90_product(const QuantizedProblem& problem, const Device& device);
WarpQuantizedConfig warp_product(const QuantizedProblem& problem, const Choice& choice);

}  // namespace fmha
