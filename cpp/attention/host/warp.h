// Chooses the warp family's tiles.
#pragma once

#include "attention/host/passes.h"
#include "attention/host/plan/problem.h"

namespace fmha {

// Its `stationary_rows` counts queries, however many heads it packs. Its config still lacks the last field,
// `split_kv`, because the split is planned from the tiling.
TiledKernel warp_forward(const AttentionProblem& problem, const Choice& choice);

// Empty if the pass does not fit the registers or the shared memory.
std::optional<TiledPass> warp_backward(const AttentionProblem& problem, Pass pass, const Choice& choice);

}  // namespace fmha
