// Ranks the tiles of a block mask, longest first. In the order of their rows, a long document's tiles could
// start last, and leave most of the GPU waiting for them.
#pragma once

#include "attention/params/build_block_mask.h"
#include "tile/global.h"

namespace fmha {

// A thread block takes the tiles of one head.
template <RankTilesConfig kConfig>
struct RankTiles {
  using Params = RankTilesParams;

  static FMHA_DEVICE void run(const Params& params) {
    const int head = ptx::block_index() % params.heads, batch = ptx::block_index() / params.heads;
    int* lengths = reinterpret_cast<int*>(ptx::dynamic_shared());
    for (int tile = ptx::thread_index(); tile < params.tiles; tile += kConfig.kThreads)
      lengths[tile] = *params.lists.of(batch, head, tile);
    ptx::sync_block();
    for (int tile = ptx::thread_index(); tile < params.tiles; tile += kConfig.kThreads) {
      int rank = 0;
      for (int other = 0; other < params.tiles; ++other)
        rank += lengths[other] + (other < tile) > lengths[tile];
      params.lists.tile_of_rank(batch, head, rank) = tile;
    }
  }
};

}  // namespace fmha
