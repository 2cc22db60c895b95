// Plans the tile list: which problems have one, and its memory.
#pragma once

#include "attention/host/plan/forward/split_kv.h"
#include "attention/params/tile_list.h"

namespace fmha {

// The memory has the counts, the tiles, the split queries, and then the partial results.
struct TileListPlan {
  KernelPlan kernel;
  int pieces, block_pieces;  // As in TileListParams.
  TileListLimits limits;
  i64 split_queries_offset;
  std::optional<ReducePlan> reduce;

  TileList in(char* memory) const;
};

// A flat batch cannot do without a list, and neither can the sm90 kernel for a latent cache.
bool needs_tile_list(const AttentionProblem& problem, const AttentionFamily& family);
bool gains_by_tile_list(const AttentionProblem& problem, const AttentionFamily& family, int multiprocessors);

// Enough for any family and device, or zero if none would list the tiles.
Size tile_list_bytes(const AttentionProblem& problem, const Lengths& lengths, int sharers);

// `tiled` is the forward kernel. Empty if the list does not fit `bytes`.
std::optional<TileListPlan> plan_tile_list(const AttentionProblem& problem, const TiledKernel& tiled,
                                           i64 bytes, const Device& device, const Target& target);

}  // namespace fmha
