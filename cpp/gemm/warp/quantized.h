// The quantized product for any GPU; docs/internals/matmul-kernels.md explains it.
#pragma once

#include "gemm/epilogue/block_sums.h"
#include "gemm/warp/mainloop.h"
#include "tile/warp_mma.h"

namespace fmha {

template <WarpGemmConfig kConfig>
struct ProductWarp {
  using Params = GemmJob;

  static constexpr GemmTiling kTiling = kConfig.tiling;
  static constexpr int kTiles = kConfig.row_tiles, kGroupWarps = kConfig.group_warps(),
                       kThreads = kConfig.threads();
  static constexpr int kGroupThreads = kGroupWarps * kWarpSize, kSlotBytes = kTiling.slot_bytes();
  static constexpr int kChunk = 64;  // The depth that is decoded at once.

  using Sums = BlockSums<kTiling>;

  static FMHA_DEVICE void run(const GemmJob& job) {
    const GemmTile tile = job.tile(ptx::block_index(), kTiling.tokens, kTiling.results, job.parts);
    const int thread = ptx::thread_index(), warp = ptx::warp_index(), group = floor_div(warp, kGroupWarps);
    const auto first_result = [&](int i) {
      return ((warp & (kGroupWarps - 1)) * kTiles + i) * fragment::kWarpRows;
    };
    constexpr int kRound = kTiling.groups * kTiling.depth;

    const auto fill = [&](char* stage, int depth) {
      const auto copy = [&]<Box kBox>(char* to, const GlobalMatrix& from, int row, int column) {
        copy_box_async<kBox, kGroupThreads>(to, from, from.batches.at<kTiling.batch_runs>(tile.batch), row,
                                            column, thread & (kGroupThreads - 1));
      };
      reinterpret_cast<Slot<kTiling>*>(stage)->fill(job.operands, tile, depth, copy);
    };
    DepthWalk<kSlotBytes, kTiling.stages, decltype(fill)> walk(
        ptx::dynamic_shared() + group * kTiling.stages * kSlotBytes,
        {tile.part * kRound, job.parts * kRound, job.depth}, group * kTiling.depth, fill);
    const ResultRun<kTiling> results(job, tile.batch, tile.first_result + Sums::first_of_run(thread));
    const Levels<kTiling> levels(ptx::dynamic_shared(), job, tile.batch);
    levels.template fill<kThreads>(thread);

    Accumulator<kTiling.tokens> sums[kTiles] = {};
    walk.for_each([&](char* stage, int depth) {
      const auto& slot = *reinterpret_cast<const Slot<kTiling>*>(stage);
      const auto decoders = per_tile<kTiles>(
          [&](int i) { return Decoder<kTiling>(slot, slot.corner(tile, depth), levels, first_result(i)); });
#pragma unroll
      for (int first = 0; first < kTiling.depth; first += kChunk) {
        FragmentA<kTiling.dtype, kChunk> weights[kTiles];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) decoders.of[i].decode(weights[i], first);
        warp_mma<kConfig.atom>(sums, weights,
                               StagedTile<kTiling.dtype, kTiling.tokens>{stage}.from(0, first).transposed());
      }
    });

    Sums& block_sums = *reinterpret_cast<Sums*>(ptx::dynamic_shared());
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) block_sums.write(group, first_result(i), sums[i]);
    ptx::sync_block();
    const auto for_own_sums = [&](auto take) {
      Sums::for_own_tokens(job, tile, thread, kThreads, [&](int token) {
        take(tile.first_token + token,
             add_runs(kTiling.groups, [&](int i) { return block_sums.run(i, token, thread); }));
      });
    };
    if (job.parts == 1) return results.finish(for_own_sums);
    for_own_sums([&](int token, SumRun total) { results.store_part(tile.part, token, total); });
  }
};

}  // namespace fmha
