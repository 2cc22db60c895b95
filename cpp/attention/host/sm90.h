// Chooses the sm90 kernels' tiles.
#pragma once

#include "attention/host/passes.h"
#include "attention/host/plan/problem.h"

namespace fmha {

TiledKernel sm90_forward(const AttentionProblem& problem, const Target& target);

// Empty if the pass does not fit the registers or the shared memory.
std::optional<TiledPass> sm90_backward(const AttentionProblem& problem, Pass pass, const Target& target);

}  // namespace fmha
