// Computes one backward step's partial dQ, and adds it to the float32 accumulator in global memory.
#pragma once

#include "attention/sm90/config.h"
#include "tile/epilogue_staging.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// dQ sums over both consumers' keys, so dS goes through shared memory. It is computed transposed, dQ^T = K^T
// @ dS^T, which lets a block have any multiple of 16 queries.
template <Sm90BackwardConfig kConfig>
class DqAccumulator {
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers, kWarps = kConsumers * kWarpgroupWarps;
  static constexpr bool kInOrder = kConfig.pass.in_order;
  static constexpr int kQueries = kConfig.pass.accumulates_dq() ? kConfig.dq_accum().chunk_queries : 16;
  static constexpr int kDims = kConfig.dq_accum().dims;
  static constexpr bool kSplitsDims = kDims > swizzle::kSlabColumns;

  // Two dS buffers need no "empty" barrier: a warp writes step i + 2 only after every warp has written step i
  // + 1, and so has finished its MMA of step i.
  static constexpr int kBuffers = 2;  // So a step's buffer is also its parity.

 public:
  using AccDq = Accumulator<kQueries>;

  struct Storage {
    SharedTile<kConfig.dtype, kConfig.block_rows, Sm90BackwardConfig::kStationaryRows> dS[kBuffers];
    AccumulatorStaging<kQueries> staging[kWarps];
  };

  struct Step {
    WorkTile work;  // With the query's head.
    int block;
  };

  // From a consumer to its helper warp.
  struct Handoff {
    ptx::Mbarrier full, empty;
    Step step;
  };

  struct Barriers {
    ptx::Mbarrier dS_full[kBuffers];
    Handoff handoffs[kConsumers];

    FMHA_DEVICE void init() {
      for (ptx::Mbarrier& barrier : dS_full) barrier.init(kWarps);
      for (Handoff& handoff : handoffs) handoff.full.init(kWarpgroupWarps), handoff.empty.init(1);
    }
  };

  FMHA_DEVICE DqAccumulator(Storage& storage, Barriers& barriers, int warp)
      : storage_(storage), barriers_(barriers), warp_(warp) {}

  FMHA_DEVICE void store_dS(const FragmentA<kConfig.dtype, kConfig.block_rows>& dS) {
    storage_.dS[state_.stage()].write_transposed(dS, warp_ * fragment::kWarpRows);
    ptx::fence_async_proxy_as_warp();
    arrive_as_warp(barriers_.dS_full[state_.stage()]);
  }

  template <class Keys>
  FMHA_DEVICE void start_dQ(AccDq& acc_dQ, Keys keys) {
    barriers_.dS_full[state_.stage()].wait(state_.phase());
    const auto dS = storage_.dS[state_.stage()].view().template rows<kQueries>(first_query());
    start_mma(acc_dQ, keys.slab(kSplitsDims ? consumer() : 0).transposed(), dS.transposed());
    state_.advance();
  }

  FMHA_DEVICE void add_to(const BackwardScratch& scratch, Step step, const AccDq& acc_dQ) {
    if constexpr (kInOrder) {
      hand_off(step, state_.stage() ^ 1, [&] { storage_.staging[warp_].write(acc_dQ); });
    } else {
      storage_.staging[warp_].add_to(target_of(scratch, step), acc_dQ);
    }
  }

  FMHA_DEVICE void finish() {
    if constexpr (kInOrder) {
      hand_off({WorkTile::none(), 0}, state_.stage(), [] {});
    } else {
      wait_for_staging();
    }
  }

  // Runs in a helper warp, constructed with its consumer's first warp. It adds each partial dQ after that of
  // the previous tile, if `follows(step)` says that there is one. A consumer cannot afford those waits.
  template <class Follows>
  FMHA_DEVICE void add_in_order(const BackwardScratch& scratch, Follows follows) {
    if (!ptx::elect_one()) return;
    Handoff& handoff = barriers_.handoffs[consumer()];
#pragma unroll 1
    for (u32 parity = 0;; parity ^= 1) {
      handoff.full.wait(parity);
      const Step step = handoff.step;
      if (!step.work.exists()) return;
      u32* semaphore =
          scratch.semaphores_of(step.work.batch, step.work.head) + step.block * kConsumers + consumer();
      if (follows(step)) ptx::semaphore_acquire(semaphore, step.work.tile);
      ptx::tma_reduce_add(target_of(scratch, step), &storage_.staging[warp_],
                          kWarpgroupWarps * sizeof(AccumulatorStaging<kQueries>));
      ptx::tma_store_commit();
      ptx::tma_store_wait_read();
      handoff.empty.arrive();
      ptx::semaphore_release(semaphore, step.work.tile + 1);
    }
  }

 private:
  template <class Write>
  FMHA_DEVICE void hand_off(Step step, u32 parity, Write write) {
    Handoff& handoff = barriers_.handoffs[consumer()];
    handoff.empty.wait(parity ^ 1);
    write();
    // All lanes write the same value: electing one takes a register that the consumers do not have.
    if (warp_ == consumer() * kWarpgroupWarps) handoff.step = step;
    ptx::fence_async_proxy_as_warp();
    arrive_as_warp(handoff.full);
  }

  // The pieces of a consumer's warps are adjacent.
  FMHA_DEVICE float* target_of(const BackwardScratch& scratch, Step step) const {
    constexpr DqAccumLayout kLayout = kConfig.dq_accum();
    const int chunk = kSplitsDims ? step.block : step.block * kConsumers + consumer();
    const int dim = (kSplitsDims ? warp_ : warp_ - consumer() * kWarpgroupWarps) * fragment::kWarpRows;
    return scratch.dq_accum_of(step.work.batch, step.work.head, kDims) + kLayout.offset(chunk, 0, dim);
  }

  FMHA_DEVICE int consumer() const { return floor_div(warp_, kWarpgroupWarps); }
  FMHA_DEVICE int first_query() const { return kSplitsDims ? 0 : consumer() * kQueries; }

  Storage& storage_;
  Barriers& barriers_;
  int warp_;
  PipelineState<kBuffers> state_;
};

}  // namespace fmha
