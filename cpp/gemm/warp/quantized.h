// The quantized matmul for any GPU; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/accum_staging.h"
#include "gemm/warp/mainloop.h"
#include "tile/warp_mma.h"

namespace fmha {

template <WarpQuantizedConfig kConfig>
struct QuantizedMatmulWarp {
  using Params = QuantizedJob;

  static constexpr QuantizedTiling kTiling = kConfig.tiling;
  static constexpr int kTiles = kConfig.row_tiles, kGroupWarps = kConfig.group_warps(),
                       kThreads = kConfig.threads();
  static constexpr int kGroupThreads = kGroupWarps * kWarpSize, kStageBytes = kTiling.stage_bytes();
  static constexpr int kChunkK = 64;  // Decoded at once.

  using Staging = AccumStaging<kTiling>;

  static FMHA_DEVICE void run(const QuantizedJob& job) {
    const QuantizedTile tile = job.tile(ptx::block_index(), kTiling.m, kTiling.n, job.k_splits);
    const int thread = ptx::thread_index(), warp = ptx::warp_index(), group = floor_div(warp, kGroupWarps);
    const auto first_n = [&](int i) {
      return ((warp & (kGroupWarps - 1)) * kTiles + i) * fragment::kWarpRows;
    };
    constexpr int kStepK = kTiling.groups * kTiling.k;

    const auto fill = [&](char* bytes, int k) {
      const auto copy = [&]<Box kBox>(char* to, const GlobalMatrix& from, int row, int column) {
        copy_box_async<kBox, kGroupThreads>(to, from, from.batches.at<kTiling.batch_runs>(tile.batch), row,
                                            column, thread & (kGroupThreads - 1));
      };
      reinterpret_cast<QuantizedStage<kTiling>*>(bytes)->fill(job.operands, tile, k, copy);
    };
    WarpMainloop<kStageBytes, kTiling.stages, decltype(fill)> mainloop(
        ptx::dynamic_shared() + group * kTiling.stages * kStageBytes,
        {tile.split * kStepK, job.k_splits * kStepK, job.k}, group * kTiling.k, fill);
    const QuantizedEpilogue<kTiling> epilogue(job, tile.batch, tile.first_n + Staging::first_n_of(thread));
    const Levels<kTiling> levels(ptx::dynamic_shared(), job, tile.batch);
    levels.template fill<kThreads>(thread);

    Accumulator<kTiling.m> acc[kTiles] = {};
    mainloop.for_each_stage([&](char* bytes, int k) {
      const auto& stage = *reinterpret_cast<const QuantizedStage<kTiling>*>(bytes);
      const auto decoders = per_tile<kTiles>(
          [&](int i) { return Decoder<kTiling>(stage, stage.origin(tile, k), levels, first_n(i)); });
#pragma unroll
      for (int first = 0; first < kTiling.k; first += kChunkK) {
        FragmentA<kTiling.dtype, kChunkK> weights[kTiles];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) decoders.of[i].decode(weights[i], first);
        warp_mma<kConfig.atom>(acc, weights,
                               StagedTile<kTiling.dtype, kTiling.m>{bytes}.from(0, first).transposed());
      }
    });

    Staging& staging = *reinterpret_cast<Staging*>(ptx::dynamic_shared());
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) staging.write(group, first_n(i), acc[i]);
    ptx::sync_block();
    const auto for_own_rows = [&](auto take) {
      Staging::for_own_rows(job, tile, thread, kThreads, [&](int m) {
        take(tile.first_m + m,
             sum_in_order(kTiling.groups, [&](int i) { return staging.read(i, m, thread); }));
      });
    };
    if (job.k_splits == 1) return epilogue.finish(for_own_rows);
    for_own_rows([&](int m, AccumVector total) { epilogue.store_split_k_partial(tile.split, m, total); });
  }
};

}  // namespace fmha
