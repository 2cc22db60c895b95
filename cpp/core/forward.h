// What a forward kernel of either family is told, besides where its operands are.
#pragma once

#include "core/band.h"
#include "core/schedule.h"
#include "core/tensor.h"

namespace fmha {

struct ForwardJob {
  float* residual;
  Schedule schedule;
  Band band;
  int group;  // Query heads for each key head.
  float scale;

  FMHA_CONSTEXPR Extents query_extents() const { return {band.rows, schedule.heads}; }
  FMHA_CONSTEXPR int key_head(Work work) const { return floor_div(work.head, group); }

  // Never empty: a tile that sees no key takes one block, all masked, and so writes its zeros.
  FMHA_CONSTEXPR Span blocks_of(Work work, int tile_queries, int block_keys) const {
    const Span queries{work.tile * tile_queries, (work.tile + 1) * tile_queries};
    const Span blocks = blocks_touching(band.seen_by_any(queries), block_keys);
    return {blocks.begin, greatest(blocks.end, blocks.begin + 1)};
  }
};

}  // namespace fmha
