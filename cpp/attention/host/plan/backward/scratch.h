// The backward call's buffers, and which ways of computing the gradients they allow.
#pragma once

#include "attention/host/plan/block_mask.h"
#include "attention/host/plan/family.h"

namespace fmha {

// Offsets in the scratch memory, which starts with its header and the dQ semaphores.
struct BackwardLayout {
  Size lse_delta, addends, dq_accum, scores, block_mask, bytes;
  Size chunk_keys;  // How many keys' scores are stored at a time, if any.
};

// XLA fixes a call's buffers before the device is known, so these two suit any device's plan.
int choose_dkv_splits(const AttentionProblem& problem);
BackwardLayout backward_layout(const AttentionProblem& problem, const Lengths& lengths, bool full = true);
// A call can do without the addends, the stored scores and, unless it is reproducible, the semaphores.
bool has_full_scratch(const AttentionProblem& problem);

// Accumulating dQ beside dK and dV saves two GEMMs of seven, but its float32 accumulator costs more than that
// when there are few keys or queries. Wider heads leave it no registers.
bool may_accumulate_dq(const AttentionProblem& problem, const Lengths& lengths);
// For a family that takes the problem on some GPU.
bool may_store_scores(AttentionProblem problem, const Lengths& lengths);
// Blocks are multiples of 16 rows, so the last one starts at such a multiple below the end.
Size most_padded_queries(Size queries);

}  // namespace fmha
