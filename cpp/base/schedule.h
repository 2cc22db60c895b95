// The order of a grid's tiles, and of the steps in a backward tile's main loop.
#pragma once

#include "base/base.h"

namespace fmha {

struct WorkTile {
  int tile, head, batch;

  FMHA_CONSTEXPR static WorkTile none() { return {-1, 0, 0}; }
  FMHA_CONSTEXPR bool exists() const { return tile >= 0; }
};

// An L2 swizzle: the (batch, head) pairs are taken in sections whose inputs fit L2. Inside a section the
// longest tiles go first. The closing section can be wider, so that its longest tiles start early enough to
// end with the rest.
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
  int position, gqa_head, steps_left;  // `position` indexes the tile's blocks.
};

// The main loop of a backward tile: each block, from last to first, for each query head of a GQA group.
// Causal K/V tiles all end at the same block, so tiles that start together read the same Q and dO together,
// from L2. If tiles end at different blocks they do not, and `head_by_head` keeps the L2 working set small.
struct Mainloop {
  Span blocks;
  int gqa_heads;
  bool head_by_head;

  // The first state of one split, when the steps are cut into `splits` consecutive runs.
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
