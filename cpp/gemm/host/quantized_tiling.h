// Each family's tiling of a quantized product.
#pragma once

#include "gemm/host/quantized_problem.h"
#include "gemm/params/quantized.h"

namespace fmha {

// With one group, two stages, and a table for each lane.
GemmTiling plain_tiling(const ProductProblem& problem, int tokens, int depth);

// Gives the tiling as many stages as fit, from two up to `most`.
void add_stages(GemmTiling& tiling, int most, int shared_bytes);

Sm90GemmConfig sm90_product(const ProductProblem& problem, const Device& device);
WarpGemmConfig warp_product(const ProductProblem& problem, const Choice& choice);

}  // namespace fmha
