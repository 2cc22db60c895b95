// The quantized product for Hopper; docs/internals/matmul-kernels.md explains it.
#pragma once

#include "gemm/epilogue/block_sums.h"
#include "gemm/sm90/mainloop.h"
#include "tile/warp_specialization.h"

namespace fmha {

// It computes y's transpose, so that the decoded weights are the operand that wgmma takes from registers.
template <Sm90GemmConfig kConfig>
struct ProductSm90 {
  using Params = Sm90GemmParams;

  static constexpr GemmTiling kTiling = kConfig.tiling;
  static constexpr int kThreads = kConfig.kConsumers * kWarpgroupSize, kStages = kTiling.stages;
  static constexpr int kChunk = kTiling.depth / 2;

  using Sums = BlockSums<kTiling>;
  using SlotRing = Pipeline<Slot<kTiling>, kStages>;
  using XChunk = SharedView<kTiling.dtype, kTiling.tokens, kChunk, kTiling.tokens>;

  static FMHA_DEVICE void run(const Params& params) {
    if (ptx::thread_index() == kWarpSize) {
      ptx::prefetch_tensor_map(params.maps.codes.map), ptx::prefetch_tensor_map(params.maps.scales.map),
          ptx::prefetch_tensor_map(params.maps.x.map);
    }
    char* shared = ptx::dynamic_shared();
    auto& barriers = *reinterpret_cast<PipelineBarriers<kStages>*>(shared + kTiling.shared_bytes());
    static_assert(sizeof(barriers) <= sm90::kControlBytes);
    const SlotRing pipeline(*reinterpret_cast<Slot<kTiling>(*)[kStages]>(shared), barriers);
    const GemmTile tile = params.job.tile(ptx::block_index(), kTiling.tokens, kTiling.results, kConfig.parts);
    run_warp_specialized<kConfig.kConsumers, kConfig.resident>(
        [&] { barriers.init(kThreads / kWarpSize); }, [&] { produce(params, tile, pipeline); },
        [&](int warp) { consume(params.job, tile, pipeline, warp); });
  }

 private:
  static FMHA_DEVICE Depths depths(const GemmJob& job, const GemmTile& tile) {
    return {tile.part * kTiling.depth, kConfig.parts * kTiling.depth, job.depth};
  }

  static FMHA_DEVICE void produce(const Params& params, const GemmTile& tile, SlotRing pipeline) {
    const int bytes = kTiling.weight_bytes() + least(params.job.tokens, kTiling.tokens) * kTiling.depth * 2;
    const bool weight_read_once = params.job.tokens <= kTiling.tokens;
    fill_slots(
        pipeline, depths(params.job, tile), bytes, [&](Slot<kTiling>& slot, int depth, ptx::Mbarrier& full) {
          slot.fill(
              params.maps, tile, depth, [&]<Box>(char* to, const MappedMatrix& from, int row, int column) {
                const ptx::BoxOrigin at{from.batches.at<kTiling.batch_runs>(tile.batch), row, 0, column};
                weight_read_once && &from != &params.maps.x
                    ? ptx::tma_load_evict_first(to, from.map, at, full)
                    : ptx::tma_load(to, from.map, at, full);
              });
        });
  }

  static FMHA_DEVICE void consume(const GemmJob& job, const GemmTile& tile, SlotRing pipeline, int warp) {
    const int thread = warp * kWarpSize + ptx::lane();
    const int first_result = (warp & (kThreads / kWarpSize - 1)) * fragment::kWarpRows;
    const ResultRun<kTiling> results(job, tile.batch, tile.first_result + Sums::first_of_run(thread));
    const Levels<kTiling> levels(ptx::dynamic_shared(), job, tile.batch);
    levels.template fill<kThreads>(thread);
    sync_consumers();

    using Weights = FragmentA<kTiling.dtype, kChunk>;
    Accumulator<kTiling.tokens> sums = {};
    add_slots<Weights>(sums, pipeline, depths(job, tile), [&](const Slot<kTiling>& slot, int depth) {
      const Decoder<kTiling> decoder(slot, slot.corner(tile, depth), levels, first_result);
      return [decoder, &slot](int chunk, Weights& weights) {
        decoder.decode(weights, chunk * kChunk);
        if (chunk == 1) ptx::fence_async_proxy_as_warp();
        return XChunk::at(slot.bytes).from_column(chunk * kChunk).transposed();
      };
    });

    Sums& block_sums = *reinterpret_cast<Sums*>(ptx::dynamic_shared());
    sync_consumers();
    block_sums.write(0, first_result, sums);
    kConfig.parts > 1 ? ptx::sync_cluster() : sync_consumers();
    results.finish([&](auto take) {
      Sums::for_own_tokens(job, tile, tile.part * kThreads + thread, kConfig.parts * kThreads,
                           [&](int token) {
                             const SumRun& own = block_sums.run(0, token, thread);
                             take(tile.first_token + token, add_runs(kConfig.parts, [&](int part) {
                                    return kConfig.parts > 1 ? ptx::load_cluster_shared(part, own) : own;
                                  }));
                           });
    });
    if constexpr (kConfig.parts > 1) ptx::sync_cluster();  // Others may still be reading this block's sums.
  }

  static FMHA_DEVICE void sync_consumers() { ptx::named_sync(1, kThreads); }
};

}  // namespace fmha
