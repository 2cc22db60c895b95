// The order in which persistent blocks take their tiles.
#pragma once

#include "base/base.h"

namespace fmha {

struct WorkTile {
  int tile, head, batch;

  FMHA_CONSTEXPR static WorkTile none() { return {-1, 0, 0}; }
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

  FMHA_CONSTEXPR WorkTile at(int index) const {
    if (index >= size()) return WorkTile::none();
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

struct MainloopState {
  int position, gqa_head, steps_left;  // The position is in the tile's blocks.
};

// The steps of one backward tile: each block, from last to first, for each member of a group of heads.
// Causal key tiles all end at the same block, so tiles that start together want the same data together, and
// find it in L2. Tiles that end at different blocks do not, and going `head_by_head` leaves L2 less to hold.
struct Mainloop {
  Span blocks;
  int gqa_heads;
  bool head_by_head;

  // The start of one of `parts` consecutive shares of the steps.
  FMHA_CONSTEXPR MainloopState start(int split, int splits) const {
    const int steps = blocks.size() * gqa_heads, each = ceil_div(steps, splits);
    const int first = least(split * each, steps),
              inner = head_by_head ? greatest(blocks.size(), 1) : gqa_heads;
    const int outer = floor_div(first, inner), rest = first - outer * inner;
    return {blocks.end - 1 - (head_by_head ? rest : outer), head_by_head ? outer : rest,
            least(each, steps - first)};
  }

  FMHA_CONSTEXPR void advance(MainloopState& state) const {
    --state.steps_left;
    if (head_by_head) {
      if (state.position-- == blocks.begin) state.position = blocks.end - 1, ++state.gqa_head;
    } else if (++state.gqa_head == gqa_heads) {
      state.gqa_head = 0, --state.position;
    }
  }
};

}  // namespace fmha
