// The forward kernel for any GPU and any head dim, and for decoding; docs/internals/warp-kernels.md and
// docs/internals/serving-kernels.md explain it.
#pragma once

#include "attention/forward/kv_rows.h"
#include "attention/forward/output.h"
#include "attention/softmax/softmax.h"
#include "attention/warp/config.h"
#include "attention/warp/find_split.h"
#include "tile/chunked_gemm.h"

namespace fmha {

// A thread block takes one tile of queries, one slice of O's columns, and all the keys or one split of them.
template <WarpForwardConfig kConfig>
class ForwardWarp {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kTiles = kTiling.row_tiles, kBlockKeys = kTiling.block_rows,
                       kHeads = kFeatures.packed_gqa_heads;
  static constexpr int kTileQueries = kConfig.tile_queries();
  static constexpr int kWarpRows = kTiling.warp_rows(), kSlices = kConfig.slices();
  static constexpr int kStagesOffset = kConfig.qk.resident_bytes(kTiling),
                       kStageBytes = kConfig.stage_bytes();
  static constexpr int kHeadDim = kConfig.qk.dim, kValueDim = kConfig.value_dim,
                       kPageSize = kConfig.kv.page_size;
  static constexpr bool kSplitKv = kConfig.split_kv, kOneBlock = kConfig.one_block;

  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Softmax = OnlineSoftmax<kType, Frag, kTiling.atom == Atom::kTf32>;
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
      const WorkTile work = job.tile_at<kFeatures>(index);
      if (!kFeatures.listed || work.exists()) ForwardWarp(params, work, {}).mainloop();
    }
  }

 private:
  FMHA_DEVICE ForwardWarp(const Params& params, WorkTile work, KvSplit split)
      : params_(params),
        job_(params.job),
        work_(work),
        split_(split),
        band_(job_.band_of<kFeatures>(work)),
        queries_(job_.queries_of<kFeatures>(work, kTileQueries)),
        first_column_(u32(ptx::block_index()) % kSlices * kConfig.slice),
        warp_(ptx::warp_index()) {}

  FMHA_DEVICE int first_row(int tile) const {
    return queries_.begin * kHeads + warp_ * kWarpRows + tile * fragment::kWarpRows;
  }

  FMHA_DEVICE auto query_rows() const {
    Extents extents = job_.query_extents;
    if constexpr (kFeatures.listed) extents.rows = queries_.end;
    const GlobalRows<const Element<kType>, kHeadDim> first_head(
        params_.query, extents, job_.query_batches.of_operand<kFeatures.sharing>(work_.batch), 0,
        work_.head * kHeads);
    return PackGqa<kHeads>::rows(first_head, extents.head_stride).from(queries_.begin * kHeads);
  }

  FMHA_DEVICE void mainloop() const {
    const auto blocks = job_.blocks_of<kFeatures>(work_, kTileQueries, kBlockKeys);
    const Span positions = kOneBlock ? Span{0, 1}
                           : kSplitKv
                               ? blocks_of_split(blocks.positions, split_.index, split_.partials.size())
                               : blocks.positions;
    const auto first_key = [&](int position) { return blocks.at(position).index * kBlockKeys; };
    const KvRows<kConfig.kv, kFeatures, kHeadDim, kValueDim> kv(job_, params_.kv, work_, band_, queries_);
    auto keys = kv.keys();
    auto values = kv.values();
    auto queries = query_rows();
    const bool only_copies =
        is_copy_warp<kTiling>(warp_) || (kFeatures.listed && first_row(0) >= queries_.end * kHeads);

    using GemmS = ChunkedGemm<kTiling, kConfig.qk, decltype(queries)>;
    const GemmS gemm_S(ptx::dynamic_shared(), queries);
    CpAsyncPipeline<kStageBytes, kConfig.stages> pipeline(ptx::dynamic_shared() + kStagesOffset);
    const auto load_values = [&](char* stage, int first) {
      ValueTile{stage}.template load<kTiling.threads(), kConfig.slice>(values.from(first), first_column_);
    };
    // A block's K and its V each take a stage. This starts the load that comes so many after a block's K.
    const auto load_after = [&](char* stage, int position, int loads) {
      position -= loads / 2;
      if (loads > 1 && position < positions.begin) return;
      loads % 2 ? load_values(stage, first_key(position))
                : gemm_S.load(stage, keys.from(first_key(position)));
    };
    if (!kSplitKv || !positions.empty()) {
      gemm_S.load_resident();
      int loads = 0;
      pipeline.start([&](char* stage) { load_after(stage, positions.end - 1, loads++); });
      if constexpr (kOneBlock) load_values(pipeline.filling() + kStageBytes, 0);
    }

    auto softmax = per_tile<kTiles>([&](int tile) {
      return Softmax({job_.extras, work_.batch, work_.head * kHeads, first_row(tile), queries_.end}, band_,
                     job_.scale_of<kFeatures>(work_));
    });
    Output acc_O[kTiles] = {};
    // From last to first, so that the block that a causal mask cuts is the one that computes the row max.
#pragma unroll 1
    for (int position = positions.end - 1; position >= positions.begin; --position) {
      const Block block = blocks.at(position);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) softmax.of[tile].load_ahead(block);
      // With small pages, each block's numbers would come from L2, and hold up its copies.
      if constexpr (kPageSize > 0 && kPageSize < 16)
        keys.from((block.index - (kConfig.stages + 1) / 2) * kBlockKeys).prefetch_pages(kBlockKeys);
      typename GemmS::Acc acc_S = {};
      gemm_S.add_all_chunks(
          acc_S, warp_, pipeline, keys.from(block.index * kBlockKeys),
          [&](char* stage) {
            if constexpr (!kOneBlock) load_after(stage, position, kConfig.stages - 1);
          },
          only_copies);
      const ValueTile value_tile{pipeline.advance(
          [&](char* stage) { load_after(stage, position, kConfig.stages); },
          [](char* landed) {
            ValueTile{landed}.template widen<kTiling.threads(), kConfig.slice, decltype(values)>();
          })};
      if (only_copies) continue;
      typename Softmax::Weights P[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        softmax.of[tile].add(acc_S[tile], softmax.of[tile].prepare(block), P[tile], acc_O[tile]);
      }
      warp_mma<kTiling.atom>(acc_O, P, value_tile);
    }

    if (only_copies) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) epilogue(softmax.of[tile], acc_O[tile]);
  }

  // Every slice stores the same LSE, or the same partial totals.
  FMHA_DEVICE void epilogue(const Softmax& softmax, const Output& acc_O) const {
    const OutputStore<kType, kValueDim, Frag> store(job_, softmax.frag(), first_column_);
    const auto store_partial = [&](int row) {
      softmax.store_partial(job_.partials, row), store.partial(row, acc_O);
    };
    if constexpr (kFeatures.listed) {
      const ListedTile& listed = job_.list.tiles[work_.tile];
      if (listed.is_split()) return store_partial(listed.partial_row_of_query_0());
    } else if constexpr (kSplitKv) {
      if (split_.partials.size() > 1) return store_partial(split_.partial() * job_.extras.queries);
    }
    float normalisers[2];
    softmax.finalize(normalisers, job_.lse);
    store.normalised(params_.output, acc_O, normalisers);
    store.unscaled(params_.unscaled_output, acc_O, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  WorkTile work_;  // Its head counts groups of packed GQA heads.
  KvSplit split_;
  Band band_;
  Span queries_;
  int first_column_, warp_;
};

}  // namespace fmha
