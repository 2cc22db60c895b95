// Releases the semaphores of dQ's accumulator. Under load a release takes about as long as a backward step,
// so the writers leave it to a warp that has nothing else to do.
#pragma once

#include "attention/params/backward_scratch.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// In shared memory.
class Releaser {
  static constexpr u32 kNapNanoseconds = 200;

  struct Request {
    u32* semaphore;  // Null after the last.
    u32 increment;
  };
  struct Mailbox {
    PipelineBarriers<1> barriers;
    Request request[1];
  };

 public:
  // For a writer.
  class Client {
   public:
    FMHA_DEVICE Client(Releaser& releaser, int writer)
        : pipeline_(releaser.mailboxes_[writer].request, releaser.mailboxes_[writer].barriers) {}

    // The release covers all that the writer has sent by TMA.
    FMHA_DEVICE void post(u32* semaphore, u32 increment) {
      pipeline_.fill([&](Request& request, ptx::Mbarrier& full) {
        ptx::complete_tma_stores();
        request = {semaphore, increment}, full.arrive();
      });
    }
    FMHA_DEVICE void close() { post(nullptr, 0); }

   private:
    Pipeline<Request, 1> pipeline_;
  };

  FMHA_DEVICE void init() {
    for (Mailbox& mailbox : mailboxes_) mailbox.barriers.init(1);
  }

  // A lane serves each writer, so that neither waits for the other, and one fence can cover both.
  FMHA_DEVICE void run() {
    Mailbox& own = mailboxes_[ptx::lane() % DqAccumLayout::kWriters];
    bool is_open = ptx::lane() < DqAccumLayout::kWriters;
    for (u32 parity = 0; ptx::any_lane(is_open);) {
      Request request{};
      if (is_open && own.barriers.full[0].test(parity)) {
        request = own.request[0], own.barriers.empty[0].arrive();
        parity ^= 1, is_open = request.semaphore;
      }
      if (!ptx::any_lane(request.semaphore != nullptr)) ptx::sleep(kNapNanoseconds);
      if (request.semaphore) ptx::semaphore_release(request.semaphore, request.increment);
    }
  }

 private:
  Mailbox mailboxes_[DqAccumLayout::kWriters];
};

}  // namespace fmha
