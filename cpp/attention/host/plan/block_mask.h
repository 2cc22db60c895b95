// The kernels that find which blocks segments, a dense mask and `mask_mod` leave visible, and the memory for
// what they write.
#pragma once

#include <optional>

#include "attention/host/plan/problem.h"

namespace fmha {

// The memory has the mask's bits, and then the lists. Neither has its address yet.
struct BlockMaskPlan {
  std::optional<KernelPlan> pack_mask;
  MaskBits bits;
  KernelPlan kernel;
  int tiles, heads, members;
  BlockMask lists;
};

// Enough for any device's tiles, held on either side.
i64 block_mask_bytes(const AttentionProblem& problem);

// Nothing, if the problem has none of those masks. A tile visits a block for all of `tile_heads` query
// heads, or for none.
std::optional<BlockMaskPlan> plan_block_mask(const AttentionProblem& problem, bool kv_stationary,
                                             int stationary_rows, int tile_heads, const Target& target);

}  // namespace fmha
