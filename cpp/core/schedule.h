// The order in which persistent blocks take their tiles.
#pragma once

#include "core/base.h"

namespace fmha {

struct Work {
  int tile, head, batch;

  FMHA_CONSTEXPR static Work none() { return {-1, 0, 0}; }
  FMHA_CONSTEXPR bool exists() const { return tile >= 0; }
};

// The (batch, head) pairs go in sections, small enough that what a section reads stays in L2. Inside a
// section the longest tiles go first. The closing section can be wider, so that its longest tiles start early
// enough to end with everything else.
struct Schedule {
  int tiles, heads, batches;
  int section, closing_section;  // Counted in (batch, head) pairs.
  bool last_tile_first;

  FMHA_CONSTEXPR int size() const { return tiles * heads * batches; }

  FMHA_CONSTEXPR Work at(int index) const {
    if (index >= size()) return Work::none();
    const int closing = greatest(heads * batches - closing_section, 0);
    const int position = floor_div(index, tiles);
    const int first = position >= closing ? closing : floor_div(position, section) * section;
    const int width = position >= closing ? heads * batches - closing : least(section, closing - first);
    const int rest = index - first * tiles;
    const int rank = floor_div(rest, width), pair = first + rest - rank * width;
    const int batch = floor_div(pair, heads);
    return {last_tile_first ? tiles - 1 - rank : rank, pair - batch * heads, batch};
  }
};

// The steps of one backward tile: each block in turn and, within a block, each member of a group of heads.
// Blocks go from last to first. Causal key tiles all end at the same block, so tiles that start together then
// want the same data together, and find it in L2.
struct Walk {
  int position, member, steps_left;  // The position is in the tile's blocks.

  // One of `parts` consecutive shares of the steps.
  FMHA_CONSTEXPR static Walk share(Span blocks, int members, int part, int parts) {
    const int steps = blocks.size() * members, each = ceil_div(steps, parts);
    const int first = least(part * each, steps), skipped = floor_div(first, members);
    return {blocks.end - 1 - skipped, first - skipped * members, least(each, steps - first)};
  }

  FMHA_CONSTEXPR void advance(int members) {
    --steps_left;
    if (++member == members) member = 0, --position;
  }
};

}  // namespace fmha
