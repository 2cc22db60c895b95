// Thread block clusters and distributed shared memory.
#pragma once

#include "ptx/barrier.h"

namespace fmha::ptx {

// A barrier for every thread of the cluster that has not exited. It orders only accesses to a thread's own
// block's shared memory, since the barrier's default fence would reach the whole GPU.
FMHA_DEVICE void arrive_at_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
}
FMHA_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Starts a store to block `rank`'s shared memory, whose bytes count towards an mbarrier there. Both are at
// the offsets that `place` and `done` have in this block's.
FMHA_DEVICE void store_in_cluster(int rank, Vector<float, 4>& place, Vector<float, 4> x, Mbarrier& done) {
  asm volatile(
      "{.reg .u32 at, done; mapa.shared::cluster.u32 at, %0, %2; mapa.shared::cluster.u32 done, %1, %2; "
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [at], {%3, %4, %5, %6}, [done];}" ::
          "r"(shared_address(&place)),
      "r"(done.address()), "r"(rank), "f"(x.x[0]), "f"(x.x[1]), "f"(x.x[2]), "f"(x.x[3])
      : "memory");
}

}  // namespace fmha::ptx
