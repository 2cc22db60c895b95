// The parameters of either family's forward kernel, besides the addresses of Q, K, V and O.
#pragma once

#include "attention/params/extras.h"
#include "base/schedule.h"
#include "base/tensor.h"

namespace fmha {

struct ForwardJob {
  float* lse;
  Schedule schedule;
  u32* tile_counter;  // Starts at zero. If null, tiles are assigned round-robin.
  Band band;
  int group;  // The schedule's heads for each key head.
  float scale;
  Extras extras;
  BatchMap query_batches, key_batches, value_batches;
  Extents query_extents, key_extents, output_extents;  // The key's are also the value's, and may be a pool's.

  FMHA_CONSTEXPR int key_head(WorkTile work) const { return floor_div(work.head, group); }

  template <Features kFeatures>
  FMHA_CONSTEXPR Band band_of(WorkTile work) const {
    return extras.band_of<kFeatures, false>(band, work.batch);
  }

  // Never empty: a tile that sees no key visits one fully masked block, and so writes its zeros.
  template <Features kFeatures>
  FMHA_CONSTEXPR auto blocks_of(WorkTile work, int tile_queries, int block_keys) const {
    auto blocks = extras.blocks_of<kFeatures>(band_of<kFeatures>(work), work.batch, work.head, work.tile,
                                              tile_queries, block_keys);
    blocks.positions.end = greatest(blocks.positions.end, blocks.positions.begin + 1);
    return blocks;
  }
};

}  // namespace fmha
