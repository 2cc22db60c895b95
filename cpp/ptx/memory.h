// Shared-memory loads, cp.async and atomics.
#pragma once

#include "base/vector.h"
#include "ptx/thread.h"

namespace fmha::ptx {

FMHA_DEVICE char* dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

FMHA_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#define FMHA_LDMATRIX(options)                                                       \
  asm volatile(                                                                      \
      "{.reg .u32 at; add.u32 at, %4, %5; "                                          \
      "ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [at];}" \
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])               \
      : "r"(shared_address(row)), "r"(distance)                                      \
      : "memory")

// Loads four 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the addresses of matrix i's rows, as
// `row` plus `distance` bytes. Added here, a constant distance becomes the instruction's immediate offset;
// added by the caller, each sum is hoisted out of the main loop into a register of its own.
template <bool kTransposed = false>
FMHA_DEVICE void ldmatrix(u32* pairs, const void* row, int distance = 0) {
  if constexpr (kTransposed) {
    FMHA_LDMATRIX(".trans");
  } else {
    FMHA_LDMATRIX("");
  }
}

// Loads a word from shared memory, with `distance` as above.
FMHA_DEVICE u32 load_word(const void* from, int distance) {
  u32 word;
  asm volatile("{.reg .u32 at; add.u32 at, %1, %2; ld.shared.b32 %0, [at];}"
               : "=r"(word)
               : "r"(shared_address(from)), "r"(distance)
               : "memory");
  return word;
}

#define FMHA_CP_ASYNC(options)                                                    \
  asm volatile(                                                                   \
      "{.reg .pred outside; setp.eq.u32 outside, %3, 0; "                         \
      "cp.async." options " [%0], [%1], %2, outside;}" ::"r"(shared_address(to)), \
      "l"(from), "n"(kBytes), "r"(int(inside))                                    \
      : "memory")

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. Unless `inside`, it reads nothing and
// writes zeros.
template <int kBytes>
FMHA_DEVICE void cp_async(void* to, const void* from, bool inside) {
  if constexpr (kBytes == 16) {  // Only this size can bypass L1.
    FMHA_CP_ASYNC("cg.shared.global.L2::128B");
  } else {
    FMHA_CP_ASYNC("ca.shared.global");
  }
}

// Commits this thread's new copies as a group, and waits for all groups but the newest kPending.
template <int kPending = 0>
FMHA_DEVICE void cp_async_commit_and_wait() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Starts to bring an address's 32 bytes to L1.
FMHA_DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

// Adds one float or, from sm_90 on, two or four to global memory, each atomically.
template <int kCount>
FMHA_DEVICE void atomic_add(float* to, const float* x) {
  if constexpr (kCount == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]),
                 "f"(x[3]));
  } else if constexpr (kCount == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1]));
  } else {
    static_assert(kCount == 1);
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x[0]));
  }
}

}  // namespace fmha::ptx
