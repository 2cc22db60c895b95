// Instructions that only the sm90 kernels use, other than barriers, TMA and wgmma.
#pragma once

#include "ptx/memory.h"

namespace fmha::ptx {

// `dynamic_shared` for a kernel without clusters, at an address that the compiler knows. Otherwise each
// address includes the block's rank in its cluster, and a main loop's descriptors use up the uniform
// registers.
FMHA_DEVICE char* unclustered_shared() {
  constexpr u32 kReservedBytes = 1024;
  if (shared_address(dynamic_shared()) != kReservedBytes) __trap();
  return static_cast<char*>(__cvta_shared_to_generic(kReservedBytes));
}

// For a wgmma descriptor, which has 14 bits for it. The address's higher bits name the block within its
// cluster.
FMHA_DEVICE u32 address_over_16(const void* shared) { return shared_address(shared) / 16 & 0x3fff; }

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
