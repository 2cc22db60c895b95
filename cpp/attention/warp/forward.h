// The forward kernel for any GPU and any head dim, and for decoding; docs/internals/warp-kernels.md and
// docs/guide/decoding.md explain it.
#pragma once

#include "attention/softmax/softmax.h"
#include "attention/warp/config.h"
#include "attention/warp/find_split.h"
#include "tile/chunked_gemm.h"
#include "tile/store.h"

namespace fmha {

// A thread block takes one tile of queries, one slice of O's columns, and all the keys or one split of them.
template <WarpForwardConfig kConfig>
class ForwardWarp {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kTiles = kTiling.row_tiles, kBlockKeys = kTiling.block_rows,
                       kHeads = kFeatures.packed_gqa_heads;
  static constexpr int kTileRows = kTiling.stationary_rows(), kTileQueries = kConfig.tile_queries();
  static constexpr int kWarpRows = kTiling.warp_rows(), kSlices = kConfig.slices();
  static constexpr int kStagesOffset = kConfig.qk.resident_bytes(kTiling),
                       kStageBytes = kConfig.stage_bytes();
  static constexpr int kHeadDim = kConfig.qk.dim, kValueDim = kConfig.value_dim,
                       kPageSize = kConfig.page_size;
  static constexpr bool kSplitKv = kConfig.split_kv, kOneBlock = kConfig.one_block;

  using Softmax = OnlineSoftmax<kType, ScoreFragment<kFeatures, kBlockKeys>, kTiling.atom == Atom::kTf32>;
  using ValueTile = StagedTile<kType, kBlockKeys>;
  using Output = Accumulator<kConfig.slice>;

 public:
  using Params = WarpForwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    const ForwardJob& job = params.job;
    const int index = floor_div(ptx::block_index(), kSlices);
    if constexpr (kSplitKv) {
      ptx::let_next_kernel_start();
      // Heads vary fastest, since their keys are adjacent in memory.
      const int grid_index = floor_div(index, job.schedule.heads),
                head = index - grid_index * job.schedule.heads;
      const KvSplit split = find_split(params.split_kv, grid_index, job.schedule.batches, [&](int batch) {
        return greatest(
            job.band_of<kFeatures>({0, 0, batch}).blocks_seen_by(0, kTileQueries, kBlockKeys).size(), 1);
      });
      if (!split.exists()) return;
      if (split.index == 0 && head == 0 && ptx::thread_index() == 0)
        params.split_kv.partials_used[split.batch] = split.partials;
      ForwardWarp(params, {0, head, split.batch}, split).mainloop();
    } else {
      ForwardWarp(params, job.schedule.at(index), {}).mainloop();
    }
  }

 private:
  FMHA_DEVICE ForwardWarp(const Params& params, WorkTile work, KvSplit split)
      : params_(params),
        job_(params.job),
        work_(work),
        split_(split),
        band_(job_.band_of<kFeatures>(work)),
        first_column_(u32(ptx::block_index()) % kSlices * kConfig.slice),
        warp_(ptx::warp_index()) {}

  FMHA_DEVICE int first_row(int tile) const {
    return work_.tile * kTileRows + warp_ * kWarpRows + tile * fragment::kWarpRows;
  }
  FMHA_DEVICE int batch_in(const BatchMap& batches) const {
    return batches.of_operand<kFeatures.sharing>(work_.batch);
  }

  template <class T, int kDim, class Void>
  FMHA_DEVICE auto query_rows(Void* array, const Extents& extents, int batch, int row) const {
    return PackGqa<kHeads>::rows(GlobalRows<T, kDim>(array, extents, batch, 0, work_.head * kHeads),
                                 extents.head_stride)
        .from(row);
  }

  // A masked key's weight is zero, but 0 * NaN in V is NaN. So rows past the length load as zeros, and so do
  // those of pages that the window has left behind, which may be another batch's by now.
  template <int kDim>
  FMHA_DEVICE auto kv_rows(const void* array, const BatchMap& batches, bool ends_at_length) const {
    const GlobalRows<const Element<kType>, kDim> rows(array, job_.key_extents, batch_in(batches), 0,
                                                      job_.key_head(work_));
    if constexpr (kPageSize > 0) {
      const Span seen = band_.seen_by_any({work_.tile * kTileQueries, (work_.tile + 1) * kTileQueries});
      return PagedRows<const Element<kType>, kDim, kPageSize>{rows, params_.pages.of(work_.batch), seen, 0};
    } else {
      return rows.shortened(ends_at_length ? job_.band.columns - band_.columns : 0);
    }
  }

  FMHA_DEVICE void mainloop() const {
    const auto blocks = job_.blocks_of<kFeatures>(work_, kTileQueries, kBlockKeys);
    const Span positions = kOneBlock  ? Span{0, 1}
                           : kSplitKv ? split_.blocks_among(blocks.positions)
                                      : blocks.positions;
    const auto first_key = [&](int position) { return blocks.at(position).index * kBlockKeys; };
    const auto keys = kv_rows<kHeadDim>(params_.key, job_.key_batches, false);
    const auto values = kv_rows<kValueDim>(params_.value, job_.value_batches, true);
    auto queries = query_rows<const Element<kType>, kHeadDim>(
        params_.query, job_.query_extents, batch_in(job_.query_batches), work_.tile * kTileRows);

    using GemmS = ChunkedGemm<kTiling, kConfig.qk, decltype(queries)>;
    const GemmS gemm_S(ptx::dynamic_shared(), queries);
    CpAsyncPipeline<kStageBytes> pipeline(ptx::dynamic_shared() + kStagesOffset);
    const auto load_values = [&](char* stage, int first) {
      ValueTile{stage}.template load<kTiling.threads(), kConfig.slice>(values.from(first), first_column_);
    };
    if (!kSplitKv || !positions.empty()) {
      gemm_S.load_resident();
      gemm_S.load(pipeline.filling(), keys.from(first_key(positions.end - 1)));
      if constexpr (kOneBlock) load_values(pipeline.filling() + kStageBytes, 0);
    }

    auto softmax = per_tile<kTiles>([&](int tile) {
      return Softmax({job_.extras, work_.batch, work_.head * kHeads, first_row(tile)}, band_,
                     job_.extras.scale_of<kFeatures>(work_.batch, job_.scale));
    });
    Output acc_O[kTiles] = {};
    // From last to first, so that the block that a causal mask cuts is the one that computes the row max.
#pragma unroll 1
    for (int position = positions.end - 1; position >= positions.begin; --position) {
      const Block block = blocks.at(position);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) softmax.of[tile].load_ahead(block);
      typename GemmS::Acc acc_S = {};
      gemm_S.add_all_chunks(acc_S, warp_, pipeline, keys.from(block.index * kBlockKeys), [&](char* stage) {
        if constexpr (!kOneBlock) load_values(stage, block.index * kBlockKeys);
      });
      const ValueTile value_tile{pipeline.advance([&](char* stage) {
        if (position > positions.begin) gemm_S.load(stage, keys.from(first_key(position - 1)));
      })};
      if (is_copy_warp<kTiling>(warp_)) continue;
      typename Softmax::Weights P[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        softmax.of[tile].add(acc_S[tile], softmax.of[tile].prepare(block), P[tile], acc_O[tile]);
      }
      warp_mma<kTiling.atom>(acc_O, P, value_tile);
    }

    if (is_copy_warp<kTiling>(warp_)) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) epilogue(first_row(tile), softmax.of[tile], acc_O[tile]);
  }

  // Every slice stores the same LSE, or the same partial totals.
  FMHA_DEVICE void epilogue(int row, const Softmax& softmax, const Output& acc_O) const {
    if constexpr (kSplitKv) {
      if (split_.partials.size() > 1) {
        softmax.store_partial(params_.split_kv.totals, split_.partial());
        const auto rows = query_rows<float, round_up(kValueDim, SplitKv::kRun)>(
            params_.split_kv.outputs, Extents::dense(job_.band.rows, job_.extras.heads), split_.partial(),
            row);
        return store<DType::kFloat32>(rows, first_column_, acc_O, {1, 1});
      }
    }
    float normalisers[2];
    softmax.finalize(normalisers, job_.lse);
    const auto rows_of = [&](void* array) {
      return query_rows<Element<kType>, kValueDim>(array, job_.output_extents, work_.batch, row);
    };
    store<kType>(rows_of(params_.output), first_column_, acc_O, normalisers);
    if (kFeatures.dropout && params_.unscaled_output)
      softmax.store_unscaled(rows_of(params_.unscaled_output), first_column_, acc_O, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  WorkTile work_;  // Its head counts groups of packed GQA heads.
  KvSplit split_;
  Band band_;
  int first_column_, warp_;
};

}  // namespace fmha
