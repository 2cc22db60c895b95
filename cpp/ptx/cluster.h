// The blocks of a cluster, which run together and can read each other's shared memory.
#pragma once

#include "ptx/memory.h"

namespace fmha::ptx {

// A barrier for every thread of the cluster that has not exited. It orders only their accesses to their
// own block's shared memory: the barrier's own fence would reach the whole GPU. So a read from another block
// is known to be over only if its value was used before.
FMHA_DEVICE void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

// What the block of this rank holds in the place where this block holds `own`.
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
