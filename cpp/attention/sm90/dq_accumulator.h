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
  static constexpr bool kInOrder = kConfig.pass.in_order, kClaims = kLayout.has_semaphores && !kInOrder;
  static constexpr u32 kClaimed = 1, kStored = 2;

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

  // For a writer, in each step. The first tile to reach a piece stores it, and the others add to it. In a
  // deterministic pass they go in order, and `follows` says whether an earlier tile visits the block.
  FMHA_DEVICE void write(const BackwardScratch& scratch, WorkTile work, int block, bool follows) {
    u32* semaphores = scratch.semaphores_of(work.batch, work.head);
    u32* semaphore = semaphores + piece_of(block);
    float* to =
        scratch.dq_accum_of(work.batch, work.head, kLayout.dims) + i64(piece_of(block)) * (sizeof(Piece) / 4);
    const auto has_reached = [&](u32 value) {
      return poll(semaphores, scratch.padded_queries / kConfig.block_rows, work.head, block, value);
    };
    bool is_stored = !kLayout.has_semaphores, is_first = false;
    if constexpr (kClaims) is_stored = has_reached(kStored);
    if constexpr (kInOrder) {
      if (follows && !has_reached(work.tile)) pass_on(work), ptx::semaphore_acquire(semaphore, work.tile);
      ptx::sync_warp();
    }
    // The whole warp waits, since a lone lane polls much more often. A claim waits for the data, so that no
    // tile waits for a claim whose owner is waiting too.
    barriers_.full[consumer_].wait(parity_), parity_ ^= 1;
    if (ptx::elect_one()) {
      is_first = kInOrder ? !follows : !is_stored && ptx::semaphore_raise(semaphore, kClaimed) == 0;
      if (kClaims && !is_stored && !is_first) ptx::semaphore_acquire(semaphore, kStored);
      if constexpr (kInOrder) ptx::complete_tma_stores();
      ptx::fence_async_proxy();
      // In parts, since the producer's loads would queue behind a whole piece. Semaphores leave less time for
      // that.
      const int bytes = sizeof(Piece) / (kInOrder ? 2 : is_stored ? 4 : 1);
#pragma unroll 1
      for (int at = 0; at < sizeof(Piece); at += bytes) {
        const char* from = reinterpret_cast<char*>(storage_.pieces + consumer_) + at;
        is_first ? ptx::tma_store_bytes(to + at / 4, from, bytes)
                 : ptx::tma_reduce_add(to + at / 4, from, bytes);
        ptx::tma_store_commit();
        if (kInOrder && at == 0 && held_) ptx::semaphore_release(held_, work.tile + 1);
        ptx::tma_store_wait_read();
      }
      barriers_.empty[consumer_].arrive();
      if (kClaims && is_first) ptx::complete_tma_stores(), ptx::semaphore_release(semaphore, kStored);
    }
    if constexpr (kInOrder) held_ = semaphore;
    if constexpr (kClaims) was_first_ = ptx::any_lane(is_first);
    ptx::sync_warp();
  }

  // For a writer, after each tile. The head is the first of its GQA group.
  FMHA_DEVICE void finish_tile(const BackwardScratch& scratch, WorkTile work) {
    if constexpr (kInOrder) pass_on(work);
    if constexpr (kLayout.counts_tiles) {
      static_assert(DqAccumLayout::kWriters == kConsumers);
      if (ptx::elect_one())
        ptx::complete_tma_stores(),
            ptx::semaphore_increment(scratch.finished_tiles_of(work.batch, work.head));
      ptx::sync_warp();
    }
    reached_ = 0;
  }

 private:
  FMHA_DEVICE int slab() const { return kSplitsDims ? consumer_ : 0; }
  FMHA_DEVICE int piece_of(int block) const { return block * kConsumers + consumer_; }

  FMHA_DEVICE void pass_on(WorkTile work) {
    if (held_ && ptx::elect_one()) ptx::complete_tma_stores(), ptx::semaphore_release(held_, work.tile + 1);
    held_ = nullptr;
    ptx::sync_warp();
  }

  // Whether a block's semaphore is known to have reached `value`, which is the same throughout a tile. Each
  // lane reads another block's, so that one load usually serves many steps.
  FMHA_DEVICE bool poll(const u32* semaphores, int blocks, int head, int block, u32 value) {
    const int lane = u32(block) % kWarpSize;
    if (head != seen_head_ || block - lane != seen_from_)
      reached_ = 0, seen_head_ = head, seen_from_ = block - lane;
    // A tile that was first in its last step is likely first again, and saves the load.
    if (!(reached_ >> lane & 1) && !was_first_) {
      const u32* own = semaphores + piece_of(least(seen_from_ + ptx::lane(), blocks - 1));
      reached_ = ptx::ballot(ptx::semaphore_try_acquire(own, value));
      ptx::sync_warp(), ptx::fence_global_async_proxy();
    }
    return reached_ >> lane & 1;
  }

  Storage& storage_;
  Barriers& barriers_;
  int consumer_;
  // In order: the last step's semaphore. Waiting for its piece and releasing it would outlast a step, so
  // unless the tile must wait anyway, it is released while TMA reads the next piece.
  u32* held_ = nullptr;
  bool was_first_ = false;
  int seen_head_ = 0, seen_from_ = 0;
  u32 reached_ = 0;  // A bit for each block from `seen_from_` on.
  // The parities of the next step to store its dS, and of the next to be handed off.
  u32 stored_ = 0, parity_ = 0;
};

}  // namespace fmha
