// One backward step's share of the queries' gradient, added to float32 sums in global memory.
#pragma once

#include "attention/sm90/config.h"
#include "tile/epilogue_staging.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// The product sums over both consumers' keys, so their score gradients meet in shared memory. It is computed
// transposed, dQ' = K' @ dS', which lets a block have any multiple of 16 queries.
template <Sm90BackwardConfig kConfig>
class DqAccumulator {
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers, kWarps = kConsumers * kWarpgroupWarps;
  static constexpr bool kInOrder = kConfig.pass.in_order;
  static constexpr int kQueries = kConfig.pass.accumulates_dq() ? kConfig.dq_accum().chunk_queries : 16;
  static constexpr int kDims = kConfig.dq_accum().dims;
  static constexpr bool kSplitsDims = kDims > swizzle::kSlabColumns;

  // Two buffers need no barrier for their reuse: a warp writes step i + 2 only after every warp has published
  // step i + 1, and so has finished its product of step i.
  static constexpr int kBuffers = 2;  // So a step's buffer is also its parity.

 public:
  using Share = Accumulator<kQueries>;

  struct Storage {
    SharedTile<kConfig.dtype, kConfig.block_rows, Sm90BackwardConfig::kStationaryRows>
        score_gradients[kBuffers];
    AccumulatorStaging<kQueries> staging[kWarps];
  };

  struct Step {
    WorkTile work;  // With the query's head.
    int block;
  };

  // From a consumer to its assistant.
  struct Handover {
    ptx::Mbarrier full, empty;
    Step step;
  };

  struct Barriers {
    ptx::Mbarrier published[kBuffers];
    Handover handovers[kConsumers];

    FMHA_DEVICE void init() {
      for (ptx::Mbarrier& barrier : published) barrier.init(kWarps);
      for (Handover& handover : handovers) handover.full.init(kWarpgroupWarps), handover.empty.init(1);
    }
  };

  FMHA_DEVICE DqAccumulator(Storage& storage, Barriers& barriers, int warp)
      : storage_(storage), barriers_(barriers), warp_(warp) {}

  FMHA_DEVICE void publish(const FragmentA<kConfig.dtype, kConfig.block_rows>& score_gradients) {
    storage_.score_gradients[at_.stage()].write_transposed(score_gradients, warp_ * fragment::kWarpRows);
    ptx::fence_async_proxy_as_warp();
    arrive_as_warp(barriers_.published[at_.stage()]);
  }

  template <class Keys>
  FMHA_DEVICE void start(Share& share, Keys keys) {
    barriers_.published[at_.stage()].wait(at_.lap());
    const auto score_gradients =
        storage_.score_gradients[at_.stage()].view().template rows<kQueries>(first_query());
    start_mma(share, keys.slab(kSplitsDims ? consumer() : 0).transposed(), score_gradients.transposed());
    at_.advance();
  }

  FMHA_DEVICE void add_to(const BackwardScratch& scratch, Step step, const Share& share) {
    if constexpr (kInOrder) {
      hand_over(step, at_.stage() ^ 1, [&] { storage_.staging[warp_].write(share); });
    } else {
      storage_.staging[warp_].add_to(sums_of(scratch, step), share);
    }
  }

  FMHA_DEVICE void finish() {
    if constexpr (kInOrder) {
      hand_over({WorkTile::none(), 0}, at_.stage(), [] {});
    } else {
      wait_for_staging();
    }
  }

  // For a consumer's assistant, made with that consumer's first warp. It adds each of its shares after that
  // of the tile before, if `follows(step)` says that there is one. A consumer cannot afford those waits.
  template <class Follows>
  FMHA_DEVICE void add_in_order(const BackwardScratch& scratch, Follows follows) {
    if (!ptx::elect_one()) return;
    Handover& handover = barriers_.handovers[consumer()];
#pragma unroll 1
    for (u32 parity = 0;; parity ^= 1) {
      handover.full.wait(parity);
      const Step step = handover.step;
      if (!step.work.exists()) return;
      u32* turn =
          scratch.semaphores_of(step.work.batch, step.work.head) + step.block * kConsumers + consumer();
      if (follows(step)) ptx::wait_for_counter(turn, step.work.tile);
      ptx::add_to_global(sums_of(scratch, step), &storage_.staging[warp_],
                         kWarpgroupWarps * sizeof(AccumulatorStaging<kQueries>));
      ptx::commit_stores();
      ptx::wait_for_sources();
      handover.empty.arrive();
      ptx::raise_after_stores(turn, step.work.tile + 1);
    }
  }

 private:
  template <class Write>
  FMHA_DEVICE void hand_over(Step step, u32 parity, Write write) {
    Handover& handover = barriers_.handovers[consumer()];
    handover.empty.wait(parity ^ 1);
    write();
    // All its lanes write the same: picking one takes a register that the consumers do not have.
    if (warp_ == consumer() * kWarpgroupWarps) handover.step = step;
    ptx::fence_async_proxy_as_warp();
    arrive_as_warp(handover.full);
  }

  // The pieces of a consumer's warps are adjacent.
  FMHA_DEVICE float* sums_of(const BackwardScratch& scratch, Step step) const {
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
  PipelineState<kBuffers> at_;
};

}  // namespace fmha
