// The blocks that a tile visits: a whole span, or the list that the block mask has for it.
#pragma once

#include "base/base.h"

namespace fmha {

struct Block {
  int index;
  bool partial;  // Segment ids, the dense mask or `mask_mod` may mask some of it.
};

// A list is its length, and then an entry for each block, in rising order. To keep memory linear in the
// sequence lengths, the last entry that fits stands for its block and all that follow it.
namespace block_list {

constexpr int kCapacity = 512;

template <class Int>
FMHA_CONSTEXPR Int words(Int columns) {
  return 1 + least(ceil_div(columns, 16), kCapacity);
}
FMHA_CONSTEXPR int entry(Block block) { return block.index * 2 + block.partial; }

FMHA_CONSTEXPR Block at(const int* list, int position) {
  const int entry = list[1 + least(position, kCapacity - 1)];
  return {(entry >> 1) + greatest(position - (kCapacity - 1), 0), bool(entry & 1)};
}

// An empty list still has an entry, for kernels that must visit something.
struct Writer {
  int* list;
  int length = 0, last = 0;

  FMHA_CONSTEXPR void add(Block block) {
    if (length < kCapacity) list[1 + length] = entry({block.index, block.partial || length == kCapacity - 1});
    length += length < kCapacity ? 1 : block.index - last;
    last = block.index;
  }
  FMHA_CONSTEXPR void finish() const {
    list[0] = length;
    if (length == 0) list[1] = entry({0, true});
  }
};

}  // namespace block_list

// One list for each tile; BuildBlockMask fills them. A step is zero along an axis where no mask varies.
struct BlockMask {
  int* words;
  i64 batch_step, head_step;
  int tile_step;
  bool is_ranked;  // By RankTiles, which has a word after each list.

  FMHA_CONSTEXPR int* of(int batch, int head, int tile) const {
    return words + batch * batch_step + head * head_step + i64(tile) * tile_step;
  }
  // The tile with the longest list has rank 0.
  FMHA_CONSTEXPR int& tile_of_rank(int batch, int head, int rank) const {
    return of(batch, head, rank + 1)[-1];
  }
};

template <bool kHasList>
struct TileBlocks {
  Span positions;
  const int* list;
  bool all_partial = false;  // Without a list.

  FMHA_CONSTEXPR Block at(int position) const {
    return kHasList ? block_list::at(list, position) : Block{position, all_partial};
  }

  // The positions of those of its blocks that are in `blocks`.
  FMHA_CONSTEXPR Span within(Span blocks) const { return {first_from(blocks.begin), first_from(blocks.end)}; }

  FMHA_CONSTEXPR int first_from(int block) const {
    Span left{positions.begin, greatest(positions.begin, positions.end)};
    while (kHasList && !left.empty()) {
      const int middle = left.begin + left.size() / 2;
      left = at(middle).index < block ? Span{middle + 1, left.end} : Span{left.begin, middle};
    }
    return kHasList ? left.begin : clamp(block, left.begin, left.end);
  }
};

// A whole span, which starts `by` blocks further on and wraps round.
struct RotatedBlocks {
  Span positions;
  int by;

  FMHA_CONSTEXPR Block at(int position) const {
    return {position + by - (position + by >= positions.end) * positions.size(), false};
  }
};

}  // namespace fmha
