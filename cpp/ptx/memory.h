// Loads and stores that threads make themselves.
#pragma once

#include "ptx/thread.h"

namespace fmha::ptx {

// Moves as one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T x[kCount];
};

template <class Storage>
FMHA_DEVICE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

FMHA_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A warp adds one to the counter, and its lane 0 gets the old value. With a branch instead of the predicate,
// ptxas stops treating the calling loop as uniform.
FMHA_DEVICE u32 fetch_and_increment(u32* counter) {
  u32 old = 0;
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xffffffff;}"
      : "+r"(old)
      : "l"(counter), "r"(lane()));
  return old;
}

// Four 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
FMHA_DEVICE void load_matrices(u32* pairs, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
}
FMHA_DEVICE void store_matrices(void* row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
FMHA_DEVICE void store_matrices_transposed(void* row, const u32* pairs) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

// Orders this thread's shared-memory accesses before later ones by TMA or wgmma.
FMHA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace fmha::ptx
