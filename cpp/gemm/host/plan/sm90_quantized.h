// Chooses the tiles of the quantized sm90 kernel, by a model of its time.
#pragma once

#include "gemm/host/plan/quantized.h"

namespace fmha {

Sm90QuantizedConfig choose_sm90_quantized(const QuantizedProblem& problem, const Device& device);

// As in QuantizedJob.
int halved_tiles(const Sm90QuantizedConfig& config, const QuantizedProblem& problem, const Device& device);

}  // namespace fmha
