// The backward kernel for Hopper; docs/internals/backward-kernel.md explains its passes and its schedule.
#pragma once

#include "attention/sm90/bias.h"
#include "attention/sm90/centered_keys.h"
#include "attention/sm90/config.h"
#include "attention/sm90/dq_accumulator.h"
#include "attention/softmax/lse_delta.h"
#include "attention/softmax/row_sums.h"
#include "tile/tile_scheduler.h"
#include "tile/warp_specialization.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// The rows of S and dP are the stationary side's. So P and dS are A operands straight from registers, and
// that side's gradients stay in registers for the whole main loop. See Pass for "qk" and "vdo".
template <Sm90BackwardConfig kConfig>
class BackwardSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = Sm90BackwardConfig::kConsumers,
                       kStationaryRows = Sm90BackwardConfig::kStationaryRows;
  static constexpr int kBlockRows = kConfig.block_rows;
  static constexpr bool kKvStationary = kPass.kv_stationary(), kAccumulatesDq = kPass.accumulates_dq();
  static constexpr bool kNeedsDs = kPass.needs_score_gradient();
  static constexpr bool kComputesDqk = kPass.gives_qk_gradient(), kComputesDv = kPass.value_gradient,
                        kIsShiftPass = kPass.gives_shift_gradient();
  static constexpr bool kCentersTile = kConfig.centers_tile(),
                        kCentersRows = kFeatures.centers_keys && !kKvStationary;
  // In a deterministic pass, each consumer has a helper warp that adds its dQ. The other helpers center K.
  static constexpr int kDqWriterWarps = kPass.in_order * kConsumers,
                       kCenteringWarps = kCentersTile * (kHelperWarps - kDqWriterWarps);

  using StationaryQkTile = SharedTile<kType, kStationaryRows, kConfig.head_dim>;
  using StationaryVdoTile = SharedTile<kType, kStationaryRows, kConfig.value_dim>;
  using StreamedQkTile = SharedTile<kType, kBlockRows, kConfig.head_dim>;
  using StreamedVdoTile = SharedTile<kType, kBlockRows, kConfig.value_dim>;
  using Frag = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;
  using Biases = BiasPipeline<Frag, kStationaryRows>;
  using Centered = CenteredKeys<StationaryQkTile, kType, kStationaryRows, kConfig.head_dim, kCenteringWarps>;
  using Center = KeyCenter<kType, kConfig.head_dim>;

  struct Storage {
    StationaryQkTile stationary_qk[kConfig.stationary_qk_stages];
    StreamedQkTile streamed_qk[kConfig.kStreamedQkStages];
    StreamedVdoTile streamed_vdo[kConfig.streamed_vdo_stages];
    // The bias, the stationary V or dO, the centered keys and dQ's buffers, in the kernels that have them. As
    // members they would each take a swizzle period even when absent. An array cannot be empty, hence the 16.
    static constexpr int kCenteredAt = Biases::kBytes + kNeedsDs * sizeof(StationaryVdoTile),
                         kDqAccumAt = kCenteredAt + kCentersTile * sizeof(StationaryQkTile);
    char optional[kDqAccumAt + kAccumulatesDq * sizeof(typename DqAccumulator<kConfig>::Storage) + 16];
    ColumnLseDelta<kBlockRows> lse_delta[kConfig.kStreamedQkStages];
    PipelineBarriers<kConfig.stationary_qk_stages> stationary_qk_barriers;
    PipelineBarriers<1> stationary_vdo_barriers;
    PipelineBarriers<kConfig.kStreamedQkStages> streamed_qk_barriers;
    PipelineBarriers<kConfig.streamed_vdo_stages> streamed_vdo_barriers;
    typename DqAccumulator<kConfig>::Barriers dq_accum_barriers;
    typename Biases::Barriers bias_barriers;
    typename Centered::Barriers centered_barriers;
    TileScheduler::Storage scheduler;

    FMHA_DEVICE auto& stationary_vdo() {
      return reinterpret_cast<StationaryVdoTile(&)[1]>(optional[Biases::kBytes]);
    }
    FMHA_DEVICE auto& centered_keys() { return reinterpret_cast<StationaryQkTile&>(optional[kCenteredAt]); }
    FMHA_DEVICE auto& dq_accum() {
      return reinterpret_cast<typename DqAccumulator<kConfig>::Storage&>(optional[kDqAccumAt]);
    }
  };
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());

  struct SideMapRows {
    MapRows qk, vdo;

    FMHA_DEVICE SideMapRows(const SideBatches& batches, const SideExtents& extents, int batch, int length)
        : qk(MapRows::of<kFeatures.bounds>(batches.qk.of_operand<kFeatures.sharing>(batch), extents.qk,
                                           length)),
          vdo(MapRows::of<kFeatures.bounds>(batches.vdo.of_operand<kFeatures.sharing>(batch), extents.vdo,
                                            length)) {}
  };

  struct Accumulators {
    Accumulator<StationaryQkTile::kColumns> dQK;
    Accumulator<StationaryVdoTile::kColumns> dV;
    DsRowSums<kType, Frag> dS_row_sums;
  };

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    BackwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    run_warp_specialized<kConsumers>([&] { self.init(); }, [&] { self.produce(); },
                                     [&](int warp) { self.consume(warp); },
                                     [&](int helper) { self.help(helper); });
  }

 private:
  FMHA_DEVICE BackwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        scheduler_(shared.scheduler),
        stationary_qk_(shared.stationary_qk, shared.stationary_qk_barriers),
        stationary_vdo_(shared.stationary_vdo(), shared.stationary_vdo_barriers),
        streamed_qk_(shared.streamed_qk, shared.streamed_qk_barriers),
        streamed_vdo_(shared.streamed_vdo, shared.streamed_vdo_barriers),
        pipeline_bias_(shared.optional, shared.bias_barriers),
        centered_keys_(shared.centered_keys(), shared.centered_barriers) {}

  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    shared_.stationary_qk_barriers.init(kWarps + kCenteringWarps);
    shared_.stationary_vdo_barriers.init(kWarps);
    shared_.streamed_qk_barriers.init(kWarps);
    shared_.streamed_vdo_barriers.init(kWarps);
    shared_.dq_accum_barriers.init();
    shared_.bias_barriers.init(kWarps);
    if constexpr (kCentersTile) shared_.centered_barriers.init(kWarps);
    shared_.scheduler.barriers.init(kWarps + kCenteringWarps);
  }

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures, kPass>(work, kStationaryRows, kBlockRows);
  }

  FMHA_DEVICE void produce() {
    scheduler_.produce<kPass.in_order>(
        job_.schedule, params_.tile_counter, [&](WorkTile work, auto prefetch_next) {
          const auto blocks = blocks_of(work);
          const Mainloop mainloop = job_.mainloop_of(kPass, blocks.positions);
          MainloopState state = job_.mainloop_start(kPass, work, blocks.positions);
          if (state.steps_left <= 1) prefetch_next();
          if (state.steps_left == 0) return;
          const Band band = job_.band_of<kFeatures, kPass>(work);
          const SideMapRows stationary(job_.stationary_batches, params_.stationary_extents, work.batch,
                                       band.rows);
          const SideMapRows streamed(job_.streamed_batches, params_.streamed_extents, work.batch,
                                     band.columns);
          const int stationary_row = work.tile * kStationaryRows + stationary.qk.shift,
                    stationary_head = job_.stationary_head(kPass, work);
          const int first_head = job_.first_streamed_head(kPass, work);
          const auto load_step = [&] {
            const int block = blocks.at(state.position).index;
            load_streamed(work.batch, streamed, block * kBlockRows, first_head + state.gqa_head);
            const int matrix = job_.extras.bias_layout.matrix<kFeatures>(
                work.batch, job_.query_head(kPass, work, state.gqa_head));
            pipeline_bias_.load(params_.bias, matrix, work.tile, block);
          };
          // The stationary tiles' stages are released late, so the first step's tiles are loaded before them.
          StationaryQkTile::prefetch(params_.stationary_qk, stationary.qk.batch, stationary_row,
                                     stationary.qk.head(stationary_head));
          if constexpr (kNeedsDs)
            StationaryVdoTile::prefetch(params_.stationary_vdo, stationary.vdo.batch, stationary_row,
                                        stationary.vdo.head(stationary_head));
          load_step();
          if constexpr (kNeedsDs)
            stationary_vdo_.load(params_.stationary_vdo, stationary.vdo.batch, stationary_row,
                                 stationary.vdo.head(stationary_head));
          stationary_qk_.load(params_.stationary_qk, stationary.qk.batch, stationary_row,
                              stationary.qk.head(stationary_head));
#pragma unroll 1
          for (mainloop.advance(state); state.steps_left > 0; mainloop.advance(state)) {
            if (state.steps_left == 1) prefetch_next();
            load_step();
          }
        });
  }

  FMHA_DEVICE void load_streamed(int batch, SideMapRows rows, int row, int head) {
    auto& lse_delta = shared_.lse_delta[streamed_qk_.stage()];
    streamed_qk_.fill([&](StreamedQkTile& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(sizeof(tile) + kKvStationary * sizeof(lse_delta));
      tile.load(params_.streamed_qk, rows.qk.batch, row + rows.qk.shift, rows.qk.head(head), full);
      if constexpr (kKvStationary) {
        ptx::tma_load_bytes(&lse_delta, lse_delta.source(job_.scratch.lse_delta_of(batch, head), row),
                            sizeof(lse_delta), full);
      }
    });
    streamed_vdo_.load(params_.streamed_vdo, rows.vdo.batch, row + rows.vdo.shift, rows.vdo.head(head));
  }

  FMHA_DEVICE void help(int helper) {
    helper < kDqWriterWarps ? add_in_order(helper) : center_keys(helper - kDqWriterWarps);
  }

  FMHA_DEVICE void center_keys(int writer) {
    if constexpr (kCentersTile) {
      for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
        if (job_.mainloop_start(kPass, work, blocks_of(work).positions).steps_left > 0)
          centered_keys_.write(writer, stationary_qk_, {job_, work.batch, job_.stationary_head(kPass, work)});
      }
    }
  }

  FMHA_DEVICE void add_in_order(int consumer) {
    if constexpr (kPass.in_order) {
      static_assert(!kFeatures.has_block_mask(), "the tiles that visit a block must be consecutive");
      DqAccumulator<kConfig>(shared_.dq_accum(), shared_.dq_accum_barriers, consumer * kWarpgroupWarps)
          .add_in_order(job_.scratch, [&](auto step) {
            return --step.work.tile >= 0 && blocks_of(step.work).positions.contains(step.block);
          });
    }
  }

  FMHA_DEVICE void consume(int warp) {
    const PingPong<kConsumers> ping_pong(floor_div(warp, kWarpgroupWarps));
    large_scores_ = has_large_scores(job_);
    DqAccumulator<kConfig> dq_accum(shared_.dq_accum(), shared_.dq_accum_barriers, warp);
    for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
      const int first_row = work.tile * kStationaryRows + warp * fragment::kWarpRows;
      const WarpMask<Frag> mask(job_.band_of<kFeatures, kPass>(work),
                                {first_row, first_row + fragment::kWarpRows});
      RowLseDelta row_lse_delta;
      if constexpr (!kKvStationary)
        row_lse_delta.load(job_.scratch.lse_delta_of(work.batch, work.head), first_row);
      const float scale = job_.extras.scale_of<kFeatures>(work.batch, job_.scale);
      Accumulators acc{};

      const auto blocks = blocks_of(work);
      const Mainloop mainloop = job_.mainloop_of(kPass, blocks.positions);
      MainloopState state = job_.mainloop_start(kPass, work, blocks.positions);
      if (state.steps_left > 0) {
        stationary_qk_.wait();
        if constexpr (kNeedsDs) stationary_vdo_.wait();
      }
#pragma unroll 1
      for (; state.steps_left > 0; mainloop.advance(state)) {
        const Frag frag{job_.extras, work.batch, job_.query_head(kPass, work, state.gqa_head), first_row};
        const Block block = blocks.at(state.position);
        const SoftmaxGradient<kType, Frag> softmax_grad(job_, frag, block, scale);
        typename DqAccumulator<kConfig>::AccDq acc_dQ;
        if constexpr (kKvStationary) {
          step(warp, ping_pong, state, softmax_grad, mask, shared_.lse_delta[streamed_qk_.stage()], acc,
               dq_accum, acc_dQ);
        } else {
          step(warp, ping_pong, state, softmax_grad, mask, row_lse_delta, acc, dq_accum, acc_dQ);
        }
        if constexpr (kAccumulatesDq)
          dq_accum.add_to(job_.scratch, {{work.tile, frag.first_head, work.batch}, block.index}, acc_dQ);
      }

      if constexpr (kComputesDv) {
        store_gradient<kType, kPass, kConfig.value_dim>(job_.value_gradient, job_, work, first_row, 0, acc.dV,
                                                        value_gradient_scale<kFeatures>(job_));
      }
      if constexpr (kCentersRows) {
        acc.dS_row_sums.remove_center(Center(job_, work.batch, job_.first_streamed_head(kPass, work)),
                                      acc.dQK, 0);
      }
      if constexpr (kComputesDqk) {
        store_gradient<kType, kPass, kConfig.head_dim>(job_.qk_gradient, job_, work, first_row, 0, acc.dQK,
                                                       scale);
      }
      if constexpr (kIsShiftPass) acc.dS_row_sums.store(job_, work, first_row);
    }
    if constexpr (kAccumulatesDq) dq_accum.finish();
  }

  template <class LseDelta>
  FMHA_DEVICE void step(int warp, const PingPong<kConsumers>& ping_pong, MainloopState state,
                        SoftmaxGradient<kType, Frag> softmax_grad, const WarpMask<Frag>& mask,
                        const LseDelta& lse_delta, Accumulators& acc, DqAccumulator<kConfig>& dq_accum,
                        typename DqAccumulator<kConfig>::AccDq& acc_dQ) {
    constexpr int kRows = fragment::kWarpgroupRows;
    const int own_row = floor_div(warp, kWarpgroupWarps) * kRows;
    const bool last = state.steps_left == 1;
    const auto stationary_qk = stationary_qk_.current().view();
    Accumulator<kBlockRows> acc_S, acc_dP;
    FragmentA<kType, kBlockRows> P, dS;

    // First ping-pong turn: S and dP.
    const auto streamed_qk = streamed_qk_.wait().view();
    const auto streamed_vdo = streamed_vdo_.current().view();
    ping_pong.wait();
    start_mma(acc_S, stationary_qk.template rows<kRows>(own_row), streamed_qk.transposed());
    if constexpr (kNeedsDs) {
      streamed_vdo_.wait();
      start_mma(acc_dP, stationary_vdo_.current().view().template rows<kRows>(own_row),
                streamed_vdo.transposed());
    }
    ping_pong.signal_next();

    const auto bias = pipeline_bias_.take(warp);
    wait_for_mma<kNeedsDs>(acc_S);
    const auto lse = lse_delta.read(lse_delta::kLse);
    if (!kAccumulatesDq && last) stationary_qk_.release();
    Accumulator<kBlockRows> raw_S;
    if constexpr (kFeatures.scale_gradient) raw_S = acc_S;
    softmax_grad.recompute_P(acc_S, lse, mask, large_scores_, bias);

    if constexpr (kNeedsDs) {
      wait_for_mma<0>(acc_dP);
      const auto delta = lse_delta.read(lse_delta::kDelta);
      if (last) stationary_vdo_.release();
      if (kCentersTile && last) stationary_qk_.release();
      if constexpr (!kComputesDv) streamed_vdo_.release();
      if constexpr (kIsShiftPass) {
        streamed_qk_.release();
        acc.dS_row_sums.add(softmax_grad, acc_dP, acc_S, raw_S, delta);
      } else {
        softmax_grad.compute_dS(acc_dP, acc_S, delta);
        dS.assign(acc_dP);
        if constexpr (kCentersRows) acc.dS_row_sums.add_rounded(dS);
        fence_operand(dS);
      }
    } else {
      ptx::fence_async_proxy_as_warp();  // For the reads of the LSE.
      streamed_qk_.release();
      softmax_grad.drop(acc_S);
      streamed_vdo_.wait();
    }
    if constexpr (kComputesDv) P.assign(acc_S), fence_operand(P);
    if constexpr (kAccumulatesDq) {
      dq_accum.store_dS(dS);  // Its fence also covers the reads of the LSE and delta.
    } else if constexpr (kKvStationary && kComputesDqk) {
      ptx::fence_async_proxy_as_warp();
    }

    // Second turn: dV, dK and dQ. The shift pass has none.
    if constexpr (!kIsShiftPass) ping_pong.wait();
    if constexpr (kComputesDv) start_mma(acc.dV, P, streamed_vdo, true);
    if constexpr (kComputesDqk) start_mma(acc.dQK, dS, streamed_qk, true);
    if constexpr (!kIsShiftPass && !kAccumulatesDq) ping_pong.signal_next();
    if constexpr (kComputesDv) {
      wait_for_mma<kComputesDqk>(acc.dV);
      streamed_vdo_.release();
    }
    // Only now, so that acc_dQ can reuse P's registers.
    if constexpr (kAccumulatesDq) {
      dq_accum.start_dQ(acc_dQ,
                        kCentersTile ? centered_keys_.wait(stationary_qk_.phase() ^ last) : stationary_qk);
      ping_pong.signal_next();
    }
    if constexpr (kComputesDqk) {
      wait_for_mma<kAccumulatesDq>(acc.dQK);
      streamed_qk_.release();
    }
    if constexpr (kAccumulatesDq) {
      wait_for_mma<0>(acc_dQ);
      if (last) kCentersTile ? centered_keys_.release() : stationary_qk_.release();
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  bool large_scores_;
  Storage& shared_;
  TileScheduler scheduler_;
  Pipeline<StationaryQkTile, kConfig.stationary_qk_stages> stationary_qk_;
  Pipeline<StationaryVdoTile, 1> stationary_vdo_;
  Pipeline<StreamedQkTile, kConfig.kStreamedQkStages> streamed_qk_;
  Pipeline<StreamedVdoTile, kConfig.streamed_vdo_stages> streamed_vdo_;
  Biases pipeline_bias_;
  Centered centered_keys_;
};

}  // namespace fmha
