// The quantized matmul for any GPU; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/partial_sums.h"
#include "gemm/scheduler/quantized.h"
#include "gemm/warp/mainloop.h"
#include "tile/warp_mma.h"

namespace fmha {

template <WarpQuantizedConfig kConfig>
struct QuantizedMatmulWarp {
  using Params = QuantizedJob;

  static constexpr QuantizedTiling kTiling = kConfig.tiling;
  static constexpr int kTiles = kConfig.row_tiles, kSliceWarps = kConfig.slice_warps(),
                       kThreads = kConfig.threads();
  static constexpr int kSliceThreads = kSliceWarps * kWarpSize, kStageBytes = kTiling.stage_bytes();
  static constexpr int kAlongM = kTiling.m / kPatchM;
  static constexpr int kChunkK = 64;  // Decoded at once.

  using Sums = PartialSums<kTiling, 1>;

  static FMHA_DEVICE void run(const QuantizedJob& job) {
    const int split = u32(ptx::block_index()) % job.k_splits;
    const QuantizedTile tile = find_tile<kTiling>(job, floor_div(ptx::block_index(), job.k_splits));
    if (kTiling.ragged && tile.rows.empty()) return;
    const int thread = ptx::thread_index(), warp = ptx::warp_index(), slice = floor_div(warp, kSliceWarps);
    const auto first_n = [&](int i) {
      return ((warp & (kSliceWarps - 1)) * kTiles + i) * fragment::kWarpRows;
    };
    constexpr int kStepK = kTiling.slices * kTiling.k;

    const auto fill = [&](char* bytes, int k) {
      const auto copy = [&]<Box kBox>(char* to, const GlobalMatrix& from, int row, int column) {
        copy_box_async<kBox, kSliceThreads>(to, from, from.batches.at<kTiling.batch_runs>(tile.batch), row,
                                            column, thread & (kSliceThreads - 1));
      };
      auto& stage = *reinterpret_cast<QuantizedStage<kTiling>*>(bytes);
      stage.fill_weight(job.operands, tile, k, copy), stage.fill_x(job.operands.x, tile, k, copy);
    };
    WarpMainloop<kStageBytes, kTiling.stages, decltype(fill)> mainloop(
        ptx::dynamic_shared() + slice * kTiling.stages * kStageBytes,
        {split * kStepK, job.k_splits * kStepK, tile.k}, slice * kTiling.k, fill);
    const auto epilogues = per_tile<kTiles>(
        [&](int i) { return QuantizedEpilogue<kTiling>(job, tile, lane_cells(tile, first_n(i))); });
    Levels<kTiling> levels(ptx::dynamic_shared());
    levels.template fill<kThreads>(table_of<kTiling>(job, tile.batch), thread);

    const auto places = per_tile<kTiles>([&](int i) { return LanePlace<kTiling>(first_n(i)); });
    Accumulator<kTiling.m> acc[kTiles] = {};
    mainloop.for_each_stage([&](char* bytes, int k) {
      const auto& stage = *reinterpret_cast<const QuantizedStage<kTiling>*>(bytes);
      const auto decoders = per_tile<kTiles>(
          [&](int i) { return Decoder<kTiling>(stage, stage.origin(tile, k), levels, places.of[i]); });
#pragma unroll
      for (int first = 0; first < kTiling.k; first += kChunkK) {
        FragmentA<kTiling.dtype, kChunkK> weights[kTiles];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) decoders.of[i].decode(weights[i], first);
        warp_mma<kConfig.atom>(acc, weights,
                               StagedTile<kTiling.dtype, kTiling.m>{bytes}.from(0, first).transposed());
      }
    });

    Sums& sums = *reinterpret_cast<Sums*>(ptx::dynamic_shared());
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      sums.send(slice, first_n(i), acc[i], [](int, AccumVector& place, AccumVector x) { place = x; });
    ptx::sync_block();
    const auto finish = [&](const QuantizedEpilogue<kTiling>& epilogue, int n,
                            const Accumulator<kTiling.m>& own) {
      const auto owns = [&](int i) { return Sums::owns(slice, n, i); };
      const auto total = [&](int i) { return sums.total(slice, n, own, i); };
      if (job.k_splits == 1) return epilogue.template finish<kAlongM>(owns, total);
      const LaneCells cells = lane_cells(tile, n);
#pragma unroll
      for (int i = 0; i < kAlongM; ++i) {
        const int m = cells.m + i * kPatchM;
        if (owns(i) && m < job.m && cells.n < job.n)
          job.split_k_partials[job.partial_index(split, tile.batch, m, cells.n)] = total(i);
      }
    };
    finish(epilogues.of[0], first_n(0), acc[0]);
    if constexpr (kTiles == 2) finish(epilogues.of[1], first_n(1), acc[1]);
  }
};

}  // namespace fmha
