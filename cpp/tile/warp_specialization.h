// Warp specialization: one producer warp, and consumer warpgroups that ping-pong on the tensor cores.
#pragma once

#include "base/sm90_block.h"
#include "ptx/barrier.h"
#include "ptx/cluster.h"
#include "ptx/thread.h"

namespace fmha {

// Runs `init()` in one thread, then `produce()` in one warp and `consume(warp)` in all the consumers' warps,
// which are numbered from zero. The producer is a whole warp so that its state can live in uniform registers:
// it has very few others. The other warps of its warpgroup, which have as few, can run `help(index)`.
template <int kConsumers, int kProducerRegisters = sm90::producer_registers(kConsumers), class Init,
          class Produce, class Consume, class... Help>
FMHA_DEVICE void run_warp_specialized(Init init, Produce produce, Consume consume, Help... help) {
  const int warp = ptx::warp_index();
  if (ptx::thread_index() == 0) {
    init();
    ptx::fence_async_proxy();
  }
  ptx::sync_block();
  if (warp < kWarpgroupWarps) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0) {
      produce();
    } else {
      (help(warp - 1), ...);
    }
  } else {
    ptx::warpgroup_reg_alloc<sm90::consumer_registers(kConsumers, kProducerRegisters)>();
    consume(warp - kWarpgroupWarps);
  }
}

// Makes the consumers issue their MMAs in turn, so that one's softmax overlaps another's MMAs. Left alone
// they fall into lockstep, and the tensor cores idle while all of them do scalar work.
template <int kConsumers>
class PingPong {
 public:
  static constexpr int kFirstFreeBarrier = 1 + kConsumers;

  FMHA_DEVICE explicit PingPong(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) signal_next();
  }
  FMHA_DEVICE void wait() const { ptx::named_sync(1 + consumer_, 2 * kWarpgroupSize); }
  FMHA_DEVICE void signal_next() const {
    ptx::named_arrive(consumer_ == kConsumers - 1 ? 1 : 2 + consumer_, 2 * kWarpgroupSize);
  }

 private:
  int consumer_;
};

}  // namespace fmha
