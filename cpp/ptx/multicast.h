// What a cluster of two blocks needs to share its loads.
#pragma once

#include "ptx/cluster.h"
#include "ptx/tma.h"

namespace fmha::ptx {

// Like `tma_load`, to the same place in both blocks. Each block's own mbarrier counts the bytes.
FMHA_DEVICE void tma_load_to_pair(void* to, const TensorMap& map, BoxOrigin at, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(done.address()), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch), "h"(u16(3))
      : "memory");
}

// Arrives at the mbarrier that block `rank` has at the offset of this one.
FMHA_DEVICE void arrive_in_cluster(int rank, Mbarrier& barrier) {
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}" ::
          "r"(barrier.address()),
      "r"(rank)
      : "memory");
}

}  // namespace fmha::ptx
