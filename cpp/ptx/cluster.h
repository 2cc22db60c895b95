// Thread block clusters and distributed shared memory.
#pragma once

#include "ptx/memory.h"

namespace fmha::ptx {

// A barrier for every thread of the cluster that has not exited. It orders only accesses to a thread's own
// block's shared memory, since the barrier's default fence would reach the whole GPU. So a load from another
// block is known to be complete only if its value was used before the barrier.
FMHA_DEVICE void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

// Loads from block `rank`'s shared memory, at the offset that `own` has in this block's.
FMHA_DEVICE Vector<float, 4> load_cluster_shared(int rank, const Vector<float, 4>& own) {
  Vector<float, 4> theirs;
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
      : "=f"(theirs.x[0]), "=f"(theirs.x[1]), "=f"(theirs.x[2]), "=f"(theirs.x[3])
      : "r"(shared_address(&own)), "r"(rank)
      : "memory");
  return theirs;
}

}  // namespace fmha::ptx
