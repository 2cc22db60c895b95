// Which weights dropout keeps; docs/reference/interface.md defines the pattern.
#pragma once

#include "attention/softmax/philox.h"
#include "attention/softmax/score_fragment.h"

namespace fmha {

// Calls `use(element, kept)` for each of the lane's cells. One draw has 16 bits for each of the 8 cells that
// a lane holds of a 16 x 16 square, when the rows are queries. Otherwise the lanes transpose their draws.
template <class Frag, class Use>
FMHA_DEVICE void draw_dropout(const Frag& frag, Block block, Use use) {
  static_assert(Frag::kHeads == 1, "a draw serves two rows of one head");
  const auto seed =
      load_operand(reinterpret_cast<const Vector<u32, 2>*>(frag.extras.seeds) + frag.head_index(0));
  const u32 threshold = frag.extras.dropout_threshold << 16;
#pragma unroll
  for (int square = 0; square < Frag::kColumns / 16; ++square) {
    const u32 down = floor_div(frag.first_row, 16), across = block.index * (Frag::kColumns / 16) + square;
    const u32 keys = Frag::kTransposed ? down : across, queries = Frag::kTransposed ? across : down;
    const Vector<u32, 4> draw =
        philox(keys * 4 + ptx::lane() % 4, queries * 8 + ptx::lane() / 4, seed.x[0], seed.x[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = Frag::kTransposed ? ptx::transpose_8x8(draw.x[i % 2 * 2 + i / 2]) : draw.x[i];
      use(square * 8 + 2 * i, word << 16 >= threshold);
      use(square * 8 + 2 * i + 1, word >= threshold);
    }
  }
}

}  // namespace fmha
