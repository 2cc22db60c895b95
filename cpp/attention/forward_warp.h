// The forward kernel for any GPU and any head dim; docs/warp-kernels.md explains it.
#pragma once

#include "attention/softmax.h"
#include "core/warp_kernels.h"
#include "tile/dot_products.h"
#include "tile/store.h"

namespace fmha {

// A block takes one tile of queries and one slice of the output's columns.
template <WarpForwardConfig kConfig>
struct ForwardWarp {
  using Params = WarpForwardParams;

  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kTiles = kTiling.row_tiles, kBlockKeys = kTiling.block_rows,
                       kTileQueries = kTiling.held_rows();
  static constexpr int kWarpRows = kTiling.warp_rows(), kSlices = kConfig.slices();
  static constexpr int kStagesOffset = kConfig.scores.resident_bytes(kTiling);

  using Scores = DotProducts<kTiling, kConfig.scores>;
  using Softmax = OnlineSoftmax<kType, Strip<kFeatures, kBlockKeys>, kTiling.atom == Atom::kTf32>;
  using ValueTile = StagedTile<kType, kBlockKeys>;

  static FMHA_DEVICE void run(const Params& params) {
    const ForwardJob& job = params.job;
    const Work work = job.schedule.at(floor_div(ptx::block_index(), kSlices));
    const int first_column = u32(ptx::block_index()) % kSlices * kConfig.slice;
    const int warp = ptx::warp_index(), key_head = job.key_head(work);
    const Band band = job.band_of<kFeatures>(work);
    const auto blocks = job.blocks_of<kFeatures>(work, kTileQueries, kBlockKeys);
    const Span positions = blocks.positions;
    const auto first_row = [&](int tile) {
      return work.tile * kTileQueries + warp * kWarpRows + tile * fragment::kWarpRows;
    };
    const auto batch_in = [&](const BatchMap& batches) {
      return batches.of_operand<kFeatures.sharing>(work.batch);
    };
    const typename Scores::Rows keys(params.key, params.key_extents, batch_in(job.key_batches), 0, key_head);
    const auto values = GlobalRows<const Element<kType>, kConfig.value_dim>(
                            params.value, params.key_extents, batch_in(job.value_batches), 0, key_head)
                            .shortened(job.band.columns - band.columns);
    const auto first_key = [&](int position) { return blocks.at(position).index * kBlockKeys; };

    const Scores scores(ptx::dynamic_shared(),
                        {params.query, job.query_extents(), batch_in(job.query_batches),
                         work.tile * kTileQueries, work.head});
    Stages<kConfig.stage_bytes()> stages(ptx::dynamic_shared() + kStagesOffset);
    scores.load_resident();
    scores.load(stages.filling(), keys.from(first_key(positions.end - 1)));

    auto softmax = per_tile<kTiles>([&](int tile) {
      return Softmax({job.extras, work.batch, work.head, first_row(tile)}, band, job.scale);
    });
    Accumulator<kConfig.slice> output[kTiles] = {};
    // From last to first, so that the block that a mask cuts is also the one that must look for a maximum.
#pragma unroll 1
    for (int position = positions.end - 1; position >= positions.begin; --position) {
      const Block block = blocks.at(position);
      typename Scores::Result products = {};
      scores.add_all(products, warp, stages, keys.from(block.index * kBlockKeys), [&](char* stage) {
        ValueTile{stage}.template load<kTiling.threads(), kConfig.slice>(
            values.from(block.index * kBlockKeys), first_column);
      });
      const ValueTile value_tile{stages.advance([&](char* stage) {
        if (position > positions.begin) scores.load(stage, keys.from(first_key(position - 1)));
      })};
      typename Softmax::Weights weights[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        softmax.of[tile].add(products[tile], block, weights[tile], output[tile]);
      }
      add_product<kTiling.atom>(output, weights, value_tile);
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = first_row(tile);
      float normalisers[2];
      // Every slice stores the same residual.
      softmax.of[tile].finish(normalisers, job.residual);
      const GlobalRows<Element<kType>, kConfig.value_dim> rows(params.output, job.query_extents(), work.batch,
                                                               row, work.head);
      store<kType>(rows, first_column, output[tile], normalisers);
    }
  }
};

}  // namespace fmha
