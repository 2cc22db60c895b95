// A thread's place in the grid, and warp shuffles and votes.
#pragma once

#include "base/base.h"
#include "ptx/target.h"

namespace fmha::ptx {

FMHA_DEVICE int thread_index() { return threadIdx.x; }
FMHA_DEVICE int block_index() { return blockIdx.x; }
FMHA_DEVICE int block_count() { return gridDim.x; }
FMHA_DEVICE int lane() { return threadIdx.x % kWarpSize; }

// Lane 0's value. This also tells the compiler that the warp agrees, so that it can use uniform registers.
FMHA_DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
FMHA_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

template <class T>
FMHA_DEVICE T shuffle_xor(T x, int lane_xor) {
  return __shfl_xor_sync(~0u, x, lane_xor);
}
template <class T>
FMHA_DEVICE T shuffle(T x, int source) {
  return __shfl_sync(~0u, x, source);
}
FMHA_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
FMHA_DEVICE u32 ballot(bool condition) { return __ballot_sync(~0u, condition); }
FMHA_DEVICE void sync_warp() { __syncwarp(); }
FMHA_DEVICE void sync_block() { __syncthreads(); }

// Programmatic dependent launch. The second kernel can start once all the first's blocks have let it, and
// sees their results only after it has waited.
FMHA_DEVICE void let_next_kernel_start() {
  if constexpr (kInstructionSet >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
FMHA_DEVICE void wait_for_previous_kernel() {
  if constexpr (kInstructionSet >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// From sm_70 on. Between polls, which would otherwise take the memory's bandwidth.
FMHA_DEVICE void sleep(u32 nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

// From sm_70 on: waits until a counter in global memory has reached `least`, and sees what its releases
// ordered.
FMHA_DEVICE void wait_for_count(const u32* counter, u32 least) {
  for (u32 seen;;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen >= least) return;
    sleep(500);
  }
}

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane holds a pair.
FMHA_DEVICE u32 transpose_8x8(u32 pair) {
  if constexpr (kInstructionSet >= 75) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  } else {
    const int holder = lane() % 4 * 8 + lane() / 8;
    return __byte_perm(shuffle(pair, holder), shuffle(pair, holder + 4), lane() & 4 ? 0x7632 : 0x5410);
  }
}

}  // namespace fmha::ptx
