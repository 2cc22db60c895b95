// One backward step's share of the queries' gradient, added to float32 sums in global memory.
#pragma once

#include "core/sm90_kernels.h"
#include "tile/outbox.h"
#include "tile/product.h"
#include "tile/ring.h"

namespace fmha {

// The product sums over both consumers' keys, so their score gradients meet in shared memory. It is computed
// transposed, dQ' = K' @ dS', which lets a block have any multiple of 16 queries.
template <Sm90BackwardConfig kConfig>
class QuerySums {
  static constexpr int kWarps = Sm90BackwardConfig::kConsumers * kWarpgroupWarps;
  static constexpr int kQueries = kConfig.pass.sums_queries() ? kConfig.query_sums().chunk_queries : 16;
  static constexpr int kDims = kConfig.query_sums().dims;
  static constexpr bool kSplitsDims = kDims > swizzle::kSlabColumns;

  // Two buffers need no barrier for their reuse: a warp writes step i + 2 only after every warp has published
  // step i + 1, and so has finished its product of step i.
  static constexpr int kBuffers = 2;

 public:
  using Share = Accumulator<kQueries>;

  struct Storage {
    SharedTile<kConfig.dtype, kConfig.block_rows, Sm90BackwardConfig::kHeldRows> score_gradients[kBuffers];
    SumOutbox<kQueries> outboxes[kWarps];
  };

  struct Barriers {
    ptx::Barrier published[kBuffers];

    FMHA_DEVICE void init() {
      for (ptx::Barrier& barrier : published) barrier.init(kWarps);
    }
  };

  FMHA_DEVICE QuerySums(Storage& storage, Barriers& barriers, int warp)
      : storage_(storage), barriers_(barriers), warp_(warp) {}

  FMHA_DEVICE void publish(const Packed<kConfig.dtype, kConfig.block_rows>& score_gradients) {
    storage_.score_gradients[at_.stage()].write_transposed(score_gradients, warp_ * fragment::kWarpRows);
    ptx::fence_async_proxy();
    ptx::sync_warp();
    arrive_as_warp(barriers_.published[at_.stage()]);
  }

  template <class Keys>
  FMHA_DEVICE void start(Share& share, Keys keys) {
    barriers_.published[at_.stage()].wait(at_.lap());
    const auto score_gradients =
        storage_.score_gradients[at_.stage()].view().template rows<kQueries>(first_query());
    start_product(share, keys.slab(kSplitsDims ? consumer() : 0).transposed(), score_gradients.transposed());
    at_.advance();
  }

  FMHA_DEVICE void add_to(const BackwardScratch& scratch, int batch, int head, int block,
                          const Share& share) {
    constexpr QuerySumLayout kLayout = kConfig.query_sums();
    const int chunk = kSplitsDims ? block : block * Sm90BackwardConfig::kConsumers + consumer();
    const int dim = (kSplitsDims ? warp_ : warp_ - consumer() * kWarpgroupWarps) * fragment::kWarpRows;
    storage_.outboxes[warp_].add_to(scratch.query_sums_of(batch, head, kDims) + kLayout.offset(chunk, 0, dim),
                                    share);
  }

 private:
  FMHA_DEVICE int consumer() const { return floor_div(warp_, kWarpgroupWarps); }
  FMHA_DEVICE int first_query() const { return kSplitsDims ? 0 : consumer() * kQueries; }

  Storage& storage_;
  Barriers& barriers_;
  int warp_;
  Cursor<kBuffers> at_;
};

}  // namespace fmha
