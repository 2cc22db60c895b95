// TMA: asynchronous bulk copies and reductions. One thread issues each.
#pragma once

#include "base/tensor.h"
#include "ptx/barrier.h"

namespace fmha::ptx {

// Coordinates in a [batch, row, head, column] array.
struct BoxOrigin {
  int batch, row, head, column;
};

// Elements outside the array load as zeros, and count towards the mbarrier's bytes.
FMHA_DEVICE void tma_load(void* to, const TensorMap& map, BoxOrigin at, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(done.address()), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch)
      : "memory");
}

// The same, for data that is read only once.
FMHA_DEVICE void tma_load_evict_first(void* to, const TensorMap& map, BoxOrigin at, Mbarrier& done) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%3, %4, %5, %6}], [%2], policy;}" ::"r"(shared_address(to)),
      "l"(&map), "r"(done.address()), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch)
      : "memory");
}

FMHA_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

FMHA_DEVICE void tma_prefetch(const TensorMap& map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch));
}

FMHA_DEVICE void tma_load_bytes(void* to, const void* from, u32 bytes, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

FMHA_DEVICE void tma_store(const TensorMap& map, BoxOrigin at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
      "r"(shared_address(from)), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch)
      : "memory");
}

FMHA_DEVICE void tma_store_bytes(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// Adds floats in shared memory to floats in global memory, each atomically.
FMHA_DEVICE void tma_reduce_add(float* to, const void* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

FMHA_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores and reductions have read their shared memory.
FMHA_DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Orders ordinary accesses to global memory and TMA's.
FMHA_DEVICE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Waits until this thread's committed stores and reductions have reached global memory, so that a release
// covers them.
FMHA_DEVICE void complete_tma_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  fence_global_async_proxy();
}

// A semaphore in global memory orders the TMA stores of different blocks: one completes its stores and adds
// to it, and the next waits for that value before it starts.
FMHA_DEVICE void semaphore_release(u32* counter, u32 increment) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(increment) : "memory");
}
FMHA_DEVICE bool semaphore_try_acquire(const u32* counter, u32 least) {
  u32 seen;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  if (seen >= least) fence_global_async_proxy();
  return seen >= least;
}
FMHA_DEVICE void semaphore_acquire(const u32* counter, u32 least) {
  while (!semaphore_try_acquire(counter, least)) continue;
}
// Raises it to at least `value`, and returns what it was. It orders nothing.
FMHA_DEVICE u32 semaphore_raise(u32* counter, u32 value) { return atomicMax(counter, value); }

}  // namespace fmha::ptx
