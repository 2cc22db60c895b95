// Computes each backward step's partial dQ, and adds it to the float32 accumulator in global memory.
#pragma once

#include "attention/sm90/config.h"
#include "tile/epilogue_staging.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// dQ sums over both consumers' keys, so dS goes through shared memory. It is computed transposed, dQ^T = K^T
// @ dS^T, which lets a block have any multiple of 16 queries. Each consumer computes one piece of it, and
// hands that to its writer: a helper warp, which does all the waiting for global memory.
template <Sm90BackwardConfig kConfig>
class DqAccumulator {
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers;
  static constexpr DqAccumLayout kLayout = kConfig.dq_accum();
  static constexpr int kQueries = kConfig.pass.accumulates_dq() ? kLayout.chunk_queries : 16;
  static constexpr bool kSplitsDims = kLayout.dims > swizzle::kSlabColumns;

  struct Piece {
    AccumulatorStaging<kQueries> of_warps[kWarpgroupWarps];
  };

 public:
  using AccDq = Accumulator<kQueries>;

  struct Storage {
    // For even and odd steps. The ping-pong orders their uses.
    SharedTile<kConfig.dtype, kConfig.block_rows, Sm90BackwardConfig::kStationaryRows> dS[2];
    Piece pieces[kConsumers];
  };

  struct Barriers {
    ptx::Mbarrier full[kConsumers], empty[kConsumers];

    FMHA_DEVICE void init() {
      for (int i = 0; i < kConsumers; ++i) full[i].init(kWarpgroupWarps), empty[i].init(1);
    }
  };

  FMHA_DEVICE DqAccumulator(Storage& storage, Barriers& barriers, int consumer)
      : storage_(storage), barriers_(barriers), consumer_(consumer) {}

  // For a consumer. Each of its steps has one call of each of the next three, in this order.
  FMHA_DEVICE void store_dS(const FragmentA<kConfig.dtype, kConfig.block_rows>& dS, int warp) {
    storage_.dS[stored_].write_transposed(dS, warp * fragment::kWarpRows);
    stored_ ^= 1;
    ptx::fence_async_proxy_as_warp();
  }

  template <class Keys>
  FMHA_DEVICE void start_dQ(AccDq& acc_dQ, Keys keys) const {
    const auto dS =
        storage_.dS[parity_].view().template rows<kQueries>(kSplitsDims ? 0 : consumer_ * kQueries);
    start_mma(acc_dQ, keys.slab(slab()).transposed(), dS.transposed());
  }

  // kLater GEMMs have started since `start_dQ`.
  template <int kLater>
  FMHA_DEVICE void hand_off(AccDq& acc_dQ, int warp) {
    barriers_.empty[consumer_].wait(parity_ ^ 1);
    wait_for_mma<kLater>(acc_dQ);
    storage_.pieces[consumer_].of_warps[warp % kWarpgroupWarps].write(acc_dQ);
    ptx::sync_warp();
    arrive_as_warp(barriers_.full[consumer_]);
    parity_ ^= 1;
  }

  // For one lane of a writer, in each step. The first tile to reach a piece stores it, and the others add to
  // it. In a deterministic pass they go in order, and `follows` says whether an earlier tile visits the
  // block.
  FMHA_DEVICE void write(const BackwardScratch& scratch, WorkTile work, int block, bool follows) {
    constexpr bool kInOrder = kConfig.pass.in_order;
    constexpr DqAccumLayout kAt = kLayout;  // nvcc calls no method of a static member.
    constexpr u32 kClaimed = 1, kStored = 2;
    const int chunk = kSplitsDims ? block : block * kConsumers + consumer_;
    u32* semaphore = scratch.semaphores_of(work.batch, work.head) + kAt.piece(chunk, slab());
    float* to = scratch.dq_accum_of(work.batch, work.head, kLayout.dims) +
                kAt.offset(chunk, 0, slab() * swizzle::kSlabColumns);

    // A tile that was first in its last step is likely first again, and saves this load.
    const bool is_stored = !kLayout.has_semaphores ||
                           (!kInOrder && !is_first_ && ptx::semaphore_try_acquire(semaphore, kStored));
    // A claim waits for the data, so that no tile waits for a claim whose owner is waiting too.
    barriers_.full[consumer_].wait(parity_), parity_ ^= 1;
    is_first_ = kInOrder ? !follows : !is_stored && ptx::semaphore_raise(semaphore, kClaimed) == 0;
    if (!is_stored && !is_first_) ptx::semaphore_acquire(semaphore, kInOrder ? work.tile : kStored);
    ptx::fence_async_proxy();
    // In parts, since the producer's loads would queue behind a whole piece. Claims leave no time for that.
    constexpr int kBytes = sizeof(Piece) / (kLayout.has_semaphores && !kInOrder ? 1 : 4);
#pragma unroll 1
    for (int at = 0; at < sizeof(Piece); at += kBytes) {
      const char* from = reinterpret_cast<char*>(storage_.pieces + consumer_) + at;
      is_first_ ? ptx::tma_store_bytes(to + at / 4, from, kBytes)
                : ptx::tma_reduce_add(to + at / 4, from, kBytes);
      ptx::tma_store_commit(), ptx::tma_store_wait_read();
    }
    barriers_.empty[consumer_].arrive();
    if (kInOrder || is_first_) ptx::semaphore_release(semaphore, kInOrder ? work.tile + 1 : kStored);
  }

 private:
  FMHA_DEVICE int slab() const { return kSplitsDims ? consumer_ : 0; }

  Storage& storage_;
  Barriers& barriers_;
  int consumer_;
  bool is_first_ = false;
  // The parities of the next step to store its dS, and of the next to be handed off.
  u32 stored_ = 0, parity_ = 0;
};

}  // namespace fmha
