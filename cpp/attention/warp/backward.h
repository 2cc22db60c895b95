// The backward kernel for any GPU and any head dim; docs/internals/warp-kernels.md explains it.
#pragma once

#include "attention/softmax/lse_delta.h"
#include "attention/softmax/row_sums.h"
#include "attention/warp/config.h"
#include "attention/warp/dq_accumulator.h"
#include "tile/chunked_gemm.h"

namespace fmha {

// A thread block takes one stationary tile and one slice of its gradients' columns. The rows of S and dP are
// the stationary side's, so P and dS are A operands straight from registers. See Pass for "qk" and "vdo".
template <WarpBackwardConfig kConfig>
class BackwardWarp {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr DType kType = kTiling.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kThreads = kTiling.threads(), kTiles = kTiling.row_tiles, kSlices = kConfig.slices();
  static constexpr int kStationaryRows = kTiling.stationary_rows(), kWarpRows = kTiling.warp_rows(),
                       kBlockRows = kTiling.block_rows;
  static constexpr int kQkColumns = kConfig.qk_columns(), kVdoColumns = kConfig.vdo_columns();
  static constexpr int kVdoOffset = kConfig.streamed_vdo_offset(),
                       kLseDeltaOffset = kConfig.lse_delta_offset();
  static constexpr bool kWhole = kConfig.whole(), kKvStationary = kPass.kv_stationary();
  static constexpr bool kNeedsDs = kPass.needs_score_gradient(), kAccumulatesDq = kPass.accumulates_dq();
  static constexpr bool kComputesDqk = kPass.gives_qk_gradient(), kComputesDv = kPass.value_gradient,
                        kIsShiftPass = kPass.gives_shift_gradient();
  static constexpr bool kCentersRows = kFeatures.centers_keys && !kKvStationary;

  using GemmS = ChunkedGemm<kTiling, kConfig.qk>;
  using GemmDp = ChunkedGemm<kTiling, kConfig.vdo>;
  using StreamedTile = StagedTile<kType, kBlockRows>;
  using LseDelta = ColumnLseDelta<kBlockRows>;
  using Frag = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;

 public:
  using Params = WarpBackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    BackwardWarp(params, params.job.schedule.at(floor_div(ptx::block_index(), kSlices))).mainloop();
  }

 private:
  template <int kOffset>
  static FMHA_DEVICE char* shared() {
    return ptx::dynamic_shared() + kOffset;
  }

  FMHA_DEVICE BackwardWarp(const Params& params, WorkTile work)
      : params_(params),
        job_(params.job),
        large_scores_(has_large_scores(job_)),
        scale_(job_.extras.scale_of<kFeatures>(work.batch, job_.scale)),
        work_(work),
        band_(job_.band_of<kFeatures, kPass>(work)),
        blocks_(job_.blocks_of<kFeatures, kPass>(work, kStationaryRows, kBlockRows)),
        warp_(ptx::warp_index()),
        first_column_(u32(ptx::block_index()) % kSlices * kConfig.slice),
        first_head_(job_.first_streamed_head(kPass, work)),
        gemm_S_(shared<0>(), stationary<GemmS>(params.stationary_qk, params.stationary_extents.qk,
                                               job_.stationary_batches.qk)),
        gemm_dP_(shared<kConfig.resident_vdo_offset()>(),
                 stationary<GemmDp>(params.stationary_vdo, params.stationary_extents.vdo,
                                    job_.stationary_batches.vdo)),
        pipeline_(shared<kConfig.stages_offset()>()) {}

  // Only the band decides where these rows end, so a side's two arrays share the registers of their bounds.
  template <class Gemm>
  FMHA_DEVICE typename Gemm::Rows stationary(const void* array, const Extents& extents,
                                             const BatchMap& batches) const {
    return typename Gemm::Rows(array, extents, batches.of_operand<kFeatures.sharing>(work_.batch),
                               work_.tile * kStationaryRows, job_.stationary_head(kPass, work_))
        .shortened(extents.rows - band_.rows);
  }
  template <class Gemm>
  FMHA_DEVICE typename Gemm::Rows streamed(const void* array, const Extents& extents, const BatchMap& batches,
                                           MainloopState at) const {
    return typename Gemm::Rows(array, extents, batches.of_operand<kFeatures.sharing>(work_.batch),
                               first_streamed_row(at), first_head_ + at.gqa_head)
        .shortened(extents.rows - band_.columns);
  }
  FMHA_DEVICE auto streamed_qk(MainloopState at) const {
    return streamed<GemmS>(params_.streamed_qk, params_.streamed_extents.qk, job_.streamed_batches.qk, at);
  }
  FMHA_DEVICE auto streamed_vdo(MainloopState at) const {
    return streamed<GemmDp>(params_.streamed_vdo, params_.streamed_extents.vdo, job_.streamed_batches.vdo,
                            at);
  }
  FMHA_DEVICE KeyCenter<kType, kConfig.qk.dim> key_center() const {
    return {job_, work_.batch, kKvStationary ? job_.stationary_head(kPass, work_) : first_head_};
  }
  FMHA_DEVICE int first_streamed_row(MainloopState at) const {
    return blocks_.at(at.position).index * kBlockRows;
  }
  FMHA_DEVICE int first_row(int tile) const {
    return work_.tile * kStationaryRows + warp_ * kWarpRows + tile * fragment::kWarpRows;
  }

  FMHA_DEVICE void load_first_stage(char* stage, MainloopState at) const {
    if constexpr (kWhole) {
      load_last_stage(stage, at);
    } else {
      gemm_S_.load(stage, streamed_qk(at));
    }
  }

  FMHA_DEVICE void load_last_stage(char* stage, MainloopState at) const {
    if constexpr (kQkColumns > 0) {
      StreamedTile{stage}.template load<kThreads, kQkColumns>(streamed_qk(at), first_column_);
    }
    if constexpr (kVdoColumns > 0) {
      StreamedTile{stage + kVdoOffset}.template load<kThreads, kVdoColumns>(streamed_vdo(at), first_column_);
    }
    if constexpr (kKvStationary) {
      const float* source =
          LseDelta::source(job_.scratch, work_.batch, first_head_ + at.gqa_head, first_streamed_row(at));
      // One float for each thread, so that no warp diverges.
#pragma unroll
      for (int first = 0; first < kBlockRows * lse_delta::kPerQuery; first += kThreads) {
        const int own = first + ptx::thread_index();
        if (first + warp_ * kWarpSize < kBlockRows * lse_delta::kPerQuery) {
          copy_async<sizeof(float)>(stage + kLseDeltaOffset + own * sizeof(float), source + own, true);
        }
      }
    }
  }

  FMHA_DEVICE void mainloop() {
    MainloopState at = job_.mainloop_start(kPass, work_, blocks_.positions);
    if (at.steps_left > 0) {
      gemm_S_.load_resident();
      if constexpr (kNeedsDs) gemm_dP_.load_resident();
      load_first_stage(pipeline_.filling(), at);
    }
    if constexpr (!kKvStationary) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        row_lse_delta_[tile].load(job_.scratch.lse_delta_of(work_.batch, work_.head), first_row(tile));
      }
    }
    const auto masks = per_tile<kTiles>([&](int tile) {
      return WarpMask<Frag>(band_, {first_row(tile), first_row(tile) + fragment::kWarpRows});
    });

#pragma unroll 1
    while (at.steps_left > 0) {
      MainloopState next = at;
      job_.mainloop_of(kPass, blocks_.positions).advance(next);
      step(at, next, masks.of);
      at = next;
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if constexpr (kComputesDv) {
        store_gradient<kType, kPass, kConfig.vdo.dim>(job_.value_gradient, job_, work_, first_row(tile),
                                                      first_column_, acc_dV_[tile],
                                                      value_gradient_scale<kFeatures>(job_));
      }
      if constexpr (kCentersRows)
        dS_row_sums_[tile].remove_center(key_center(), acc_dQK_[tile], first_column_);
      if constexpr (kComputesDqk) {
        store_gradient<kType, kPass, kConfig.qk.dim>(job_.qk_gradient, job_, work_, first_row(tile),
                                                     first_column_, acc_dQK_[tile], scale_);
      }
      if constexpr (kIsShiftPass) dS_row_sums_[tile].store(job_, work_, first_row(tile));
    }
  }

  FMHA_DEVICE void step(MainloopState at, MainloopState next, const WarpMask<Frag> (&masks)[kTiles]) {
    const Block block = blocks_.at(at.position);
    const int head = job_.query_head(kPass, work_, at.gqa_head);
    typename GemmS::Acc acc_S = {}, acc_dP = {};
    if constexpr (!kWhole) chunked_gemms(acc_S, acc_dP, at);
    char* stage = pipeline_.advance([&](char* free) {
      if (next.steps_left > 0) load_first_stage(free, next);
    });
    const auto lse_delta = [&](int tile, lse_delta::Kind kind) {
      if constexpr (kKvStationary) {
        return reinterpret_cast<const LseDelta*>(stage + kLseDeltaOffset)->read(kind);
      } else {
        return row_lse_delta_[tile].read(kind);
      }
    };

    if constexpr (kWhole) gemm_S_.add(acc_S, warp_, stage);
    if constexpr (kWhole && kNeedsDs) gemm_dP_.add(acc_dP, warp_, stage + kVdoOffset);
    FragmentA<kType, kBlockRows> P[kTiles], dS[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      SoftmaxGradient<kType, Frag> softmax_grad(job_, {job_.extras, work_.batch, head, first_row(tile)},
                                                block, scale_);
      auto raw_S = acc_S[tile];
      softmax_grad.recompute_P(acc_S[tile], lse_delta(tile, lse_delta::kLse), masks[tile], large_scores_);
      const auto delta = lse_delta(tile, lse_delta::kDelta);
      if constexpr (kIsShiftPass) {
        dS_row_sums_[tile].add(softmax_grad, acc_dP[tile], acc_S[tile], raw_S, delta);
      } else if constexpr (kNeedsDs) {
        softmax_grad.compute_dS(acc_dP[tile], acc_S[tile], delta, first_column_ == 0);
        dS[tile].assign(acc_dP[tile]);
        if constexpr (kCentersRows) dS_row_sums_[tile].add_rounded(dS[tile]);
      } else {
        softmax_grad.drop(acc_S[tile]);
      }
      if constexpr (kComputesDv) P[tile].assign(acc_S[tile]);
    }

    const WarpDqAccumulator<kConfig> dq_accum(shared<kConfig.dS_offset()>(), warp_);
    if constexpr (kAccumulatesDq) dq_accum.store_dS(dS);
    if constexpr (kComputesDv) warp_mma<kTiling.atom>(acc_dV_, P, StreamedTile{stage + kVdoOffset});
    if constexpr (kComputesDqk) warp_mma<kTiling.atom>(acc_dQK_, dS, StreamedTile{stage});
    if constexpr (kAccumulatesDq) {
      dq_accum.add_to(job_.scratch, work_.batch, head, block.index, gemm_S_.resident(), key_center());
    }
  }

  FMHA_DEVICE void chunked_gemms(typename GemmS::Acc& acc_S, typename GemmS::Acc& acc_dP, MainloopState at) {
    const auto load_last = [&](char* stage) { load_last_stage(stage, at); };
    if constexpr (kNeedsDs) {
      gemm_S_.add_all_chunks(acc_S, warp_, pipeline_, streamed_qk(at),
                             [&](char* stage) { gemm_dP_.load(stage, streamed_vdo(at)); });
      gemm_dP_.add_all_chunks(acc_dP, warp_, pipeline_, streamed_vdo(at), load_last);
    } else {
      gemm_S_.add_all_chunks(acc_S, warp_, pipeline_, streamed_qk(at), load_last);
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  bool large_scores_;
  float scale_;
  WorkTile work_;
  Band band_;
  TileBlocks<kFeatures.has_block_mask()> blocks_;
  int warp_, first_column_, first_head_;
  GemmS gemm_S_;
  GemmDp gemm_dP_;
  CpAsyncPipeline<kConfig.stage_bytes()> pipeline_;
  RowLseDelta row_lse_delta_[kTiles];
  // An accumulator cannot be empty; one that the pass does not compute is never touched, and costs nothing.
  Accumulator<greatest(kQkColumns, 16)> acc_dQK_[kTiles] = {};
  Accumulator<greatest(kVdoColumns, 16)> acc_dV_[kTiles] = {};
  DsRowSums<kType, Frag> dS_row_sums_[kTiles];
};

}  // namespace fmha
