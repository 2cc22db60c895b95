// mbarriers and named barriers.
#pragma once

#include "ptx/hopper.h"

namespace fmha::ptx {

// An mbarrier in shared memory. A phase completes when all its arrivals and expected bytes have come.
class Mbarrier {
 public:
  FMHA_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FMHA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  FMHA_DEVICE void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }
  // Arrives once this thread's earlier cp.async copies have landed.
  FMHA_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  FMHA_DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // Waits for the phase with this parity to complete. On a new barrier, parity 1 returns at once.
  FMHA_DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "retry;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  // Whether it has completed, without waiting.
  FMHA_DEVICE bool test(u32 parity) {
    u32 done;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }
  FMHA_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Named barriers; `sync_block` uses number 0.
FMHA_DEVICE void named_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
FMHA_DEVICE void named_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace fmha::ptx
