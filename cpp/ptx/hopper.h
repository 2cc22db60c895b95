// Instructions that only the sm90 kernels use, other than barriers, TMA and wgmma.
#pragma once

#include "ptx/memory.h"

namespace fmha::ptx {

// True in one lane of a converged warp, and always the same one.
FMHA_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kRegisters>
FMHA_DEVICE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
FMHA_DEVICE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An atomic increment for the warp, whose lane 0 gets the old value. With a branch instead of the predicate,
// ptxas stops treating the calling loop as uniform.
FMHA_DEVICE u32 fetch_and_increment(u32* counter) {
  u32 old = 0;
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xffffffff;}"
      : "+r"(old)
      : "l"(counter), "r"(lane()));
  return old;
}

FMHA_DEVICE void stmatrix(void* row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
FMHA_DEVICE void stmatrix_transposed(void* row, const u32* pairs) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

// Orders this thread's shared-memory accesses before later ones by TMA or wgmma.
FMHA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for a whole warp, so that one lane can then issue a TMA copy or arrive at an mbarrier for it.
FMHA_DEVICE void fence_async_proxy_as_warp() { fence_async_proxy(), sync_warp(); }

}  // namespace fmha::ptx
