// Adds each backward step's partial dQ to the float32 accumulator in global memory.
#pragma once

#include "attention/sm90/backward/dq_accumulator.h"
#include "attention/sm90/backward/releaser.h"

namespace fmha {

// A helper warp, which does all of one consumer's waiting for global memory. The first tile to reach a piece
// stores it, and the others add to it. They find out which is first by claiming the piece's semaphore or, in
// a deterministic pass, go in order.
template <Sm90BackwardConfig kConfig>
class DqWriter {
  using Dq = DqAccumulator<kConfig>;
  static constexpr DqAccumLayout kLayout = kConfig.dq_accum();
  static constexpr bool kInOrder = kConfig.pass.in_order, kClaims = kLayout.has_semaphores && !kInOrder;
  static constexpr u32 kClaimed = 1, kStored = 2;  // In order, a semaphore is the next tile's index.

 public:
  FMHA_DEVICE DqWriter(typename Dq::Storage& storage, typename Dq::Barriers& barriers, Releaser& releaser,
                       int consumer)
      : piece_(storage.pieces[consumer]),
        full_(barriers.full[consumer]),
        empty_(barriers.empty[consumer]),
        releases_(releaser, consumer),
        consumer_(consumer) {}

  // In each step. In order, `follows` says whether an earlier tile visits the block.
  FMHA_DEVICE void write(const BackwardScratch& scratch, WorkTile work, int block, bool follows) {
    u32* semaphores = scratch.semaphores_of(work.batch, work.head);
    u32* semaphore = semaphores + piece_of(block);
    const auto has_reached = [&](u32 value) {
      return poll(semaphores, scratch.padded_queries / kConfig.block_rows, work.head, block, value);
    };
    const bool is_stored = !kClaims || has_reached(kStored);
    if (kInOrder && follows && !has_reached(work.tile)) ptx::semaphore_acquire(semaphore, work.tile);

    // The whole warp waits, since a lone lane polls much more often. A claim waits for the data, so that no
    // tile waits for a claim whose owner is waiting too.
    full_.wait(parity_), parity_ ^= 1;
    if constexpr (kClaims) {
      was_first_ =
          !is_stored && ptx::any_lane(ptx::elect_one() && !ptx::semaphore_raise(semaphore, kClaimed));
      if (!is_stored && !was_first_) ptx::semaphore_acquire(semaphore, kStored);
    }

    const bool is_first = kInOrder ? !follows : was_first_;
    // In parts, since the producer's loads would queue behind a whole piece. Semaphores leave less time for
    // that.
    send(scratch.dq_accum_of(work.batch, work.head, kLayout.dims) + offset_of(block), is_first,
         kInOrder    ? 2
         : is_stored ? 4
                     : 1);
    if (kInOrder || is_first) releases_.post(semaphore, kInOrder && is_first ? work.tile + 1 : 1);
  }

  // After each tile. The head is the first of its GQA group.
  FMHA_DEVICE void finish_tile(const BackwardScratch& scratch, int batch, int head) {
    static_assert(DqAccumLayout::kWriters == Sm90BackwardConfig::kConsumers);
    if constexpr (kLayout.counts_tiles) releases_.post(scratch.finished_tiles_of(batch, head), 1);
    reached_ = 0;
  }

  FMHA_DEVICE void finish() { releases_.close(); }

 private:
  FMHA_DEVICE int piece_of(int block) const {
    constexpr DqAccumLayout layout = kLayout;
    return layout.piece(Dq::chunk_of(block, consumer_), Dq::slab_of(consumer_));
  }
  FMHA_DEVICE i64 offset_of(int block) const {
    constexpr DqAccumLayout layout = kLayout;
    return layout.offset(Dq::chunk_of(block, consumer_), 0, Dq::slab_of(consumer_) * swizzle::kSlabColumns);
  }

  FMHA_DEVICE void send(float* to, bool stores, int parts) {
    if (ptx::elect_one()) {
      ptx::fence_async_proxy();
      const int bytes = sizeof(piece_) / parts;
#pragma unroll 1
      for (int at = 0; at < sizeof(piece_); at += bytes) {
        const char* from = reinterpret_cast<const char*>(&piece_) + at;
        stores ? ptx::tma_store_bytes(to + at / 4, from, bytes)
               : ptx::tma_reduce_add(to + at / 4, from, bytes);
        ptx::tma_store_commit(), ptx::tma_store_wait_read();
      }
      empty_.arrive();
    }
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

  const typename Dq::Piece& piece_;
  ptx::Mbarrier &full_, &empty_;
  Releaser::Client releases_;
  int consumer_;
  u32 parity_ = 0;
  bool was_first_ = false;  // By a claim.
  int seen_head_ = 0, seen_from_ = 0;
  u32 reached_ = 0;  // A bit for each block from `seen_from_` on.
};

}  // namespace fmha
