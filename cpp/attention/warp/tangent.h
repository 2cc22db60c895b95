// The tangent kernel for any GPU and any head dim; docs/internals/tangent-kernel.md explains it.
#pragma once

#include "attention/tangent/online_tangent.h"
#include "attention/warp/tangent_config.h"
#include "tile/chunked_gemm.h"

namespace fmha {

// A thread block takes one tile of queries and one slice of dO's columns. A step's stages are the chunks of
// Q K^T, of dQ K^T and of Q dK^T, then V, then dV.
template <WarpTangentConfig kConfig>
class TangentWarp {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr bool kHasDq = kConfig.tangents.query, kHasDk = kConfig.tangents.key,
                        kHasDv = kConfig.tangents.value;
  static constexpr int kBlockKeys = kTiling.block_rows, kSlices = kConfig.slices();
  static constexpr int kTileRows = kTiling.stationary_rows();
  static constexpr int kHeadDim = kConfig.qk.dim, kValueDim = kConfig.value_dim, kSlice = kConfig.slice;
  static constexpr int kDqOffset = kConfig.qk.resident_bytes(kTiling),
                       kStagesOffset = kConfig.stages_offset();
  static_assert(kTiling.row_tiles == 1);

  using Softmax = OnlineTangent<kType, ScoreFragment<kFeatures, kBlockKeys>, kConfig.tangents, kSlice>;
  using Weights = typename Softmax::Weights;
  using Output = typename Softmax::Output;
  using Gemm = ChunkedGemm<kTiling, kConfig.qk>;
  using ValueTile = StagedTile<kType, kBlockKeys>;

 public:
  using Params = WarpTangentParams;

  static FMHA_DEVICE void run(const Params& params) {
    TangentWarp(params, params.job.primal.schedule.at(floor_div(ptx::block_index(), kSlices))).mainloop();
  }

 private:
  FMHA_DEVICE TangentWarp(const Params& params, WorkTile work)
      : params_(params),
        job_(params.job.primal),
        work_(work),
        band_(job_.band_of<kFeatures>(work)),
        first_column_(u32(ptx::block_index()) % kSlices * kSlice),
        warp_(ptx::warp_index()) {}

  FMHA_DEVICE typename Gemm::Rows query_rows(const void* array, const BatchMap& batches) const {
    return {array, job_.query_extents, batches.of_operand<kFeatures.sharing>(work_.batch),
            work_.tile * kTileRows, work_.head};
  }
  // Rows past the length load as zeros, since 0 * NaN is NaN.
  template <int kDim>
  FMHA_DEVICE auto kv_rows(const void* array, const BatchMap& batches, Block block) const {
    return GlobalRows<const Element<kType>, kDim>(array, job_.key_extents,
                                                  batches.of_operand<kFeatures.sharing>(work_.batch),
                                                  block.index * kBlockKeys, job_.key_head(work_))
        .shortened(job_.band.columns - band_.columns);
  }
  FMHA_DEVICE auto keys(Block block) const { return kv_rows<kHeadDim>(params_.key, job_.key_batches, block); }
  FMHA_DEVICE auto d_keys(Block block) const {
    return kv_rows<kHeadDim>(params_.d_key, params_.job.d_key_batches, block);
  }
  FMHA_DEVICE void load_values(char* stage, const void* array, const BatchMap& batches, Block block) const {
    ValueTile{stage}.template load<kTiling.threads(), kSlice>(kv_rows<kValueDim>(array, batches, block),
                                                              first_column_);
  }

  FMHA_DEVICE void mainloop() const {
    const auto blocks = job_.blocks_of<kFeatures>(work_, kTileRows, kBlockKeys);
    const Span positions = blocks.positions;
    const Gemm gemm_Q(ptx::dynamic_shared(), query_rows(params_.query, job_.query_batches));
    const Gemm gemm_dQ(ptx::dynamic_shared() + kDqOffset,
                       kHasDq ? query_rows(params_.d_query, params_.job.d_query_batches)
                              : query_rows(params_.query, job_.query_batches));
    CpAsyncPipeline<kConfig.stage_bytes()> pipeline(ptx::dynamic_shared() + kStagesOffset);
    gemm_Q.load_resident();
    if constexpr (kHasDq) gemm_dQ.load_resident();
    gemm_Q.load(pipeline.filling(), keys(blocks.at(positions.end - 1)));

    const int first_row = work_.tile * kTileRows + warp_ * fragment::kWarpRows;
    Softmax softmax(params_.job, work_, first_row, band_);
    Output acc_O{}, acc_dO{};
#pragma unroll 1
    for (int position = positions.end - 1; position >= positions.begin; --position) {
      const Block block = blocks.at(position);
      // Each starts to load the first stage that the step has, from the one it names on.
      const auto from_V = [&](char* stage) { load_values(stage, params_.value, job_.value_batches, block); };
      const auto from_dK = [&](char* stage) { kHasDk ? gemm_Q.load(stage, d_keys(block)) : from_V(stage); };
      const auto from_dQ = [&](char* stage) { kHasDq ? gemm_dQ.load(stage, keys(block)) : from_dK(stage); };
      const auto from_next_step = [&](char* stage) {
        if (position > positions.begin) gemm_Q.load(stage, keys(blocks.at(position - 1)));
      };
      const auto from_dV = [&](char* stage) {
        kHasDv ? load_values(stage, params_.d_value, params_.job.d_value_batches, block)
               : from_next_step(stage);
      };

      softmax.load_ahead(block);
      typename Gemm::Acc acc_S = {}, acc_dS = {};
      gemm_Q.add_all_chunks(acc_S, warp_, pipeline, keys(block), from_dQ);
      if constexpr (kHasDq) gemm_dQ.add_all_chunks(acc_dS, warp_, pipeline, keys(block), from_dK);
      if constexpr (kHasDk) gemm_Q.add_all_chunks(acc_dS, warp_, pipeline, d_keys(block), from_V);
      const ValueTile values{pipeline.advance(from_dV)};
      Weights P[1], dP;
      softmax.add(acc_S[0], acc_dS[0], block, P[0], dP, acc_O, acc_dO);
      // As two tiles of rows, they share the loads of V.
      Output both[] = {acc_O, acc_dO};
      const Weights weights[] = {P[0], dP};
      warp_mma<kTiling.atom>(both, weights, values);
      Output last[] = {both[1]};
      if constexpr (kHasDv) warp_mma<kTiling.atom>(last, P, ValueTile{pipeline.advance(from_next_step)});
      acc_O = both[0], acc_dO = last[0];
    }

    // Every slice stores the same tangent of the LSE.
    float normalisers[2];
    const Output d_output = softmax.finalize(acc_O, acc_dO, normalisers, job_.lse);
    const GlobalRows<Element<kType>, kValueDim> rows(params_.d_output, job_.output_extents, work_.batch,
                                                     first_row, work_.head);
    store<kType>(rows, first_column_, d_output, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  WorkTile work_;
  Band band_;
  int first_column_, warp_;
};

}  // namespace fmha
