// Stands in for cpp/ptx/thread.h.
#pragma once

#include "base/base.h"
#include "fibers.h"

namespace fmha::ptx {

FMHA_DEVICE int thread_index() { return standin::place.thread; }
FMHA_DEVICE int block_index() { return standin::place.block; }
FMHA_DEVICE int block_count() { return standin::place.blocks; }
FMHA_DEVICE int lane() { return thread_index() % kWarpSize; }

template <class T>
const T* gather(T x, const char* instruction) {
  static_assert(sizeof(T) * kWarpSize <= standin::kMailboxBytes);
  T* all = static_cast<T*>(standin::mailbox());
  all[lane()] = x;
  standin::meet_warp(instruction);
  return all;
}

template <class T>
FMHA_DEVICE T shuffle(T x, int source) {
  return gather(x, "shfl")[source % kWarpSize];
}
template <class T>
FMHA_DEVICE T shuffle_xor(T x, int lane_xor) {
  return shuffle(x, lane() ^ lane_xor);
}
FMHA_DEVICE int uniform(int x) { return shuffle(x, 0); }
FMHA_DEVICE int warp_index() { return uniform(thread_index() / kWarpSize); }

FMHA_DEVICE u32 ballot(bool condition) {
  const bool* all = gather(condition, "vote");
  u32 lanes = 0;
  for (int i = 0; i < kWarpSize; ++i) lanes |= u32(all[i]) << i;
  return lanes;
}
FMHA_DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }
FMHA_DEVICE void sync_warp() { standin::meet_warp("bar.warp.sync"); }
FMHA_DEVICE void sync_block() { standin::meet_block(); }

// Kernels run one after another here.
FMHA_DEVICE void let_next_kernel_start() {}
FMHA_DEVICE void wait_for_previous_kernel() {}
FMHA_DEVICE void sleep(u32) {}
FMHA_DEVICE void wait_for_count(const u32* counter, u32 least) {
  if (*counter < least) __builtin_trap();  // No other kernel runs that could raise it.
}

// Lane i holds columns 2 * (i % 4) and the next of row i / 4.
FMHA_DEVICE u32 transpose_8x8(u32 pair) {
  const u32* all = gather(pair, "movmatrix");
  const auto at = [all](int row, int column) {
    return all[row * 4 + column / 2] >> column % 2 * 16 & 0xffff;
  };
  return at(lane() % 4 * 2, lane() / 4) | at(lane() % 4 * 2 + 1, lane() / 4) << 16;
}

}  // namespace fmha::ptx
