// What the kernels that build the block mask are told.
#pragma once

#include "attention/params/extras.h"

namespace fmha {

// The kernel that fills MaskBits. Each warp takes 32 rows of one group.
struct PackMaskConfig {
  static constexpr int kWarps = 4;

  bool kv_stationary;
  FMHA_FIELDS(PackMaskConfig, kv_stationary);
};

struct PackMaskParams {
  const bool* mask;
  PairLayout layout;
  MaskBits bits;
  const u32* needed;  // Unless it is null, zero here makes the kernel return at once.
};

// The kernel that builds the block mask, before each kernel that reads it.
struct BlockMaskConfig {
  static constexpr int kWarps = 16, kBlocksAtOnce = 128, kSharedBytes = kBlocksAtOnce * sizeof(int);

  Features features;
  bool kv_stationary;
  FMHA_FIELDS(BlockMaskConfig, features, kv_stationary);
};

struct BlockMaskParams {
  Extras extras;
  Band band;  // Its rows are the stationary side's.
  int tiles, heads;
  int gqa_heads;  // The query heads that share a list.
  int stationary_rows, block_rows;
  const u32* needed;  // As in PackMaskParams.
  u32* tile_counter;  // The next kernel's, if this one is to zero it.
};

// The kernel that ranks a head's tiles by the lengths of their lists. Its time is quadratic in their number.
struct RankTilesConfig {
  static constexpr int kThreads = 128;

  int most_tiles = 1024;
  FMHA_FIELDS(RankTilesConfig, most_tiles);
};

struct RankTilesParams {
  BlockMask lists;
  int tiles, heads;
};

}  // namespace fmha
