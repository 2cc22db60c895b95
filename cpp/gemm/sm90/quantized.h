// The quantized matmul for Hopper; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/accum_staging.h"
#include "gemm/sm90/mainloop.h"
#include "tile/warp_specialization.h"

namespace fmha {

// It computes y's transpose, so that the decoded weights are the operand that wgmma takes from registers.
template <Sm90QuantizedConfig kConfig>
struct QuantizedMatmulSm90 {
  using Params = Sm90QuantizedParams;

  static constexpr QuantizedTiling kTiling = kConfig.tiling;
  static constexpr int kThreads = kConfig.kConsumers * kWarpgroupSize, kStages = kTiling.stages;
  static constexpr int kChunkK = kTiling.k / 2, kSplits = kConfig.k_splits;

  using Staging = AccumStaging<kTiling>;
  using Stage = QuantizedStage<kTiling>;
  using StagePipeline = Pipeline<Stage, kStages>;
  using XChunk = SharedView<kTiling.dtype, kTiling.m, kChunkK, kTiling.m>;

  static FMHA_DEVICE void run(const Params& params) {
    if (ptx::thread_index() == kWarpSize) {
      ptx::prefetch_tensor_map(params.maps.codes.map), ptx::prefetch_tensor_map(params.maps.scales.map),
          ptx::prefetch_tensor_map(params.maps.x.map);
    }
    char* shared = ptx::dynamic_shared();
    auto& barriers = *reinterpret_cast<PipelineBarriers<kStages>*>(shared + kTiling.shared_bytes());
    static_assert(sizeof(barriers) <= sm90::kControlBytes);
    const StagePipeline pipeline(*reinterpret_cast<Stage(*)[kStages]>(shared), barriers);
    const QuantizedTile tile = params.job.tile(ptx::block_index(), kTiling.m, kTiling.n, kSplits);
    run_warp_specialized<kConfig.kConsumers, kConfig.blocks_per_sm>(
        [&] { barriers.init(kThreads / kWarpSize); }, [&] { produce(params, tile, pipeline); },
        [&](int warp) { consume(params.job, tile, pipeline, warp); });
  }

 private:
  static FMHA_DEVICE KRange k_range(const QuantizedJob& job, const QuantizedTile& tile) {
    return {tile.split * kTiling.k, kSplits * kTiling.k, job.k};
  }

  static FMHA_DEVICE void produce(const Params& params, const QuantizedTile& tile, StagePipeline pipeline) {
    const int bytes = kTiling.weight_bytes() + least(params.job.m, kTiling.m) * kTiling.k * 2;
    const bool weight_read_once = params.job.m <= kTiling.m;
    producer_mainloop(
        pipeline, k_range(params.job, tile), bytes, [&](Stage& stage, int k, ptx::Mbarrier& full) {
          stage.fill(params.maps, tile, k, [&]<Box>(char* to, const MappedMatrix& from, int row, int column) {
            const ptx::BoxOrigin at{from.batches.at<kTiling.batch_runs>(tile.batch), row, 0, column};
            weight_read_once && &from != &params.maps.x ? ptx::tma_load_evict_first(to, from.map, at, full)
                                                        : ptx::tma_load(to, from.map, at, full);
          });
        });
  }

  static FMHA_DEVICE void consume(const QuantizedJob& job, const QuantizedTile& tile, StagePipeline pipeline,
                                  int warp) {
    const int thread = warp * kWarpSize + ptx::lane();
    const int first_n = (warp & (kThreads / kWarpSize - 1)) * fragment::kWarpRows;
    const QuantizedEpilogue<kTiling> epilogue(job, tile.batch, tile.first_n + Staging::first_n_of(thread));
    const Levels<kTiling> levels(ptx::dynamic_shared(), job, tile.batch);
    levels.template fill<kThreads>(thread);
    sync_consumers();

    using Weights = FragmentA<kTiling.dtype, kChunkK>;
    Accumulator<kTiling.m> acc = {};
    consumer_mainloop<Weights>(acc, pipeline, k_range(job, tile), [&](const Stage& stage, int k) {
      const Decoder<kTiling> decoder(stage, stage.origin(tile, k), levels, first_n);
      return [decoder, &stage](int chunk, Weights& weights) {
        decoder.decode(weights, chunk * kChunkK);
        if (chunk == 1) ptx::fence_async_proxy_as_warp();
        return XChunk::at(stage.bytes).from_column(chunk * kChunkK).transposed();
      };
    });

    Staging& staging = *reinterpret_cast<Staging*>(ptx::dynamic_shared());
    sync_consumers();
    staging.write(0, first_n, acc);
    kSplits > 1 ? ptx::sync_cluster() : sync_consumers();
    epilogue.finish([&](auto take) {
      Staging::for_own_rows(job, tile, tile.split * kThreads + thread, kSplits * kThreads, [&](int m) {
        take(tile.first_m + m, reduce_split_k_in_cluster(staging.read(0, m, thread)));
      });
    });
    if constexpr (kSplits > 1) ptx::sync_cluster();  // Other blocks may still be reading `staging`.
  }

  // Adds the vector at this address in each block's shared memory.
  static FMHA_DEVICE AccumVector reduce_split_k_in_cluster(const AccumVector& own) {
    return sum_in_order(kSplits,
                        [&](int split) { return kSplits > 1 ? ptx::load_cluster_shared(split, own) : own; });
  }

  static FMHA_DEVICE void sync_consumers() { ptx::named_sync(1, kThreads); }
};

}  // namespace fmha
