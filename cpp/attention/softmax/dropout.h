// Which weights dropout keeps; docs/reference/interface.md defines the pattern.
#pragma once

#include "attention/softmax/score_fragment.h"

namespace fmha {

// Philox4x32 with 7 rounds (Salmon, Moraes, Dror and Shaw, 2011). The counter's last two words are zero.
FMHA_CONSTEXPR Vector<u32, 4> philox(u32 counter0, u32 counter1, u32 key0, u32 key1) {
  Vector<u32, 4> state{counter0, counter1, 0, 0};
  for (int round = 0; round < 7; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const u64 first = u64(state.x[0]) * 0xd2511f53, second = u64(state.x[2]) * 0xcd9e8d57;
    state = {u32(second >> 32) ^ state.x[1] ^ key0, u32(second), u32(first >> 32) ^ state.x[3] ^ key1,
             u32(first)};
  }
  return state;
}

// Calls `use(element, kept)` for each of the lane's cells. One Philox draw has 16 bits for each of a lane's 8
// cells in a 16 x 16 square whose rows are queries. If the rows are keys, the lanes transpose their draws.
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
