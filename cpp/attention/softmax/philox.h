// Philox4x32 with 7 rounds (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits for each counter.
#pragma once

#include "base/base.h"
#include "base/vector.h"

namespace fmha {

// The counter's last two words are zero.
FMHA_CONSTEXPR Vector<u32, 4> philox(u32 counter0, u32 counter1, u32 key0, u32 key1) {
  Vector<u32, 4> state{counter0, counter1, 0, 0};
  for (int round = 0; round < 7; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const u64 first = u64(state.x[0]) * 0xd2511f53, second = u64(state.x[2]) * 0xcd9e8d57;
    state = {u32(second >> 32) ^ state.x[1] ^ key0, u32(second), u32(first >> 32) ^ state.x[3] ^ key1,
             u32(first)};
  }
  return state;
}

}  // namespace fmha
