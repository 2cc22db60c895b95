// Computes each backward step's partial dQ.
#pragma once

#include "attention/sm90/backward_config.h"
#include "tile/epilogue_staging.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// dQ sums over both consumers' keys, so dS goes through shared memory. It is computed transposed, dQ^T = K^T
// @ dS^T, which lets a block have any multiple of 16 queries. Each consumer computes one piece of it, and
// hands that to its DqWriter.
template <Sm90BackwardConfig kConfig>
class DqAccumulator {
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers;
  static constexpr DqAccumLayout kLayout = kConfig.dq_accum();
  static constexpr int kQueries = kConfig.pass.accumulates_dq() ? kLayout.chunk_queries : 16;
  static constexpr bool kSplitsDims = kLayout.dims > swizzle::kSlabColumns;

 public:
  struct Piece {
    AccumulatorStaging<kQueries> of_warps[kWarpgroupWarps];
  };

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

  // Where a consumer's piece of a block lies in DqAccumLayout.
  static FMHA_DEVICE int chunk_of(int block, int consumer) {
    return kSplitsDims ? block : block * kConsumers + consumer;
  }
  static FMHA_DEVICE int slab_of(int consumer) { return kSplitsDims ? consumer : 0; }

  FMHA_DEVICE DqAccumulator(Storage& storage, Barriers& barriers, int consumer)
      : storage_(storage), barriers_(barriers), consumer_(consumer) {}

  // Each step has one call of each of the next three, in this order.
  FMHA_DEVICE void store_dS(const FragmentA<kConfig.dtype, kConfig.block_rows>& dS, int warp) {
    storage_.dS[stored_].write_transposed(dS, warp * fragment::kWarpRows);
    stored_ ^= 1;
    ptx::fence_async_proxy_as_warp();
  }

  template <class Keys>
  FMHA_DEVICE void start_dQ(AccDq& acc_dQ, Keys keys) const {
    const auto dS = storage_.dS[parity_].view().template rows<kQueries>(chunk_of(0, consumer_) * kQueries);
    start_mma(acc_dQ, keys.slab(slab_of(consumer_)).transposed(), dS.transposed());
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

 private:
  Storage& storage_;
  Barriers& barriers_;
  int consumer_;
  // The parities of the next step to store its dS, and of the next to be handed off.
  u32 stored_ = 0, parity_ = 0;
};

}  // namespace fmha
