// Plans the kernels that build the block mask: the blocks that segments, a dense mask and `mask_mod` leave
// visible.
#pragma once

#include <optional>

#include "attention/host/plan/problem.h"
#include "attention/params/build_block_mask.h"

namespace fmha {

// The memory has the dense mask's bits, and then each tile's list of blocks. Neither has its address yet.
struct BlockMaskPlan {
  std::optional<KernelPlan> pack_mask;
  MaskBits bits;
  std::optional<KernelPlan> kernel;  // Builds the lists.
  int tiles, heads, heads_per_list;
  BlockMask lists;
  i64 lists_offset;
  std::optional<KernelPlan> rank_tiles;
};

// Enough for any device's tiles, with either side stationary.
Size block_mask_bytes(const AttentionProblem& problem, const Lengths& lengths);

// Empty if the problem has none of those masks. A tile visits a block for all of `tile_heads` query heads, or
// for none. With `ranks`, the tiles are ranked unless they are very many.
std::optional<BlockMaskPlan> plan_block_mask(const AttentionProblem& problem, bool kv_stationary,
                                             int stationary_rows, int tile_heads, bool ranks,
                                             const Target& target);

// For listed tiles, which have no lists of blocks, but visit all that the band leaves.
std::optional<BlockMaskPlan> plan_mask_bits(const AttentionProblem& problem, const Target& target);

}  // namespace fmha
