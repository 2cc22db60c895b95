// The backward kernel for Hopper; docs/internals/backward-kernel.md explains its passes and its schedule.
#pragma once

#include "attention/sm90/backward/pipelines.h"
#include "attention/softmax/row_sums.h"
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
  static constexpr bool kTransposes = kConfig.transposed_stages > 0;
  static_assert(!kTransposes || (kComputesDqk && !kAccumulatesDq));
  // Packing P early then keeps ptxas from serialising the wgmmas. Elsewhere it only lengthens the softmax.
  static constexpr bool kLacksRegisters =
      kAccumulatesDq ? !kConfig.addends && greatest(kConfig.head_dim, kConfig.value_dim) > 64
                     : kComputesDv && kComputesDqk && kConfig.head_dim + kConfig.value_dim > 256;
  static constexpr int kLastDsBarrier = PingPong<kConsumers>::kFirstFreeBarrier;

  using Pipelines = BackwardPipelines<kConfig>;
  using Frag = typename Pipelines::Frag;
  using Dq = typename Pipelines::Dq;
  using Scores = typename Frag::Scores;
  using Operand =
      Conditional<kType == DType::kFloat32, Tf32FragmentA<kBlockRows>, FragmentA<kType, kBlockRows>>;
  using Center = KeyCenter<kType, kConfig.head_dim>;

  // What a consumer's warp keeps from tile to tile.
  struct Consumer {
    int warp, index;
    PingPong<kConsumers> ping_pong;
    bool large_scores;
    Dq dq;
  };

  // And from step to step.
  struct Tile {
    WorkTile work;
    int first_row;
    WarpMask<Frag> mask;
    float scale;
    Conditional<kConfig.rotates, RotatedBlocks, TileBlocks<kFeatures.has_block_mask()>> blocks;
    Mainloop mainloop;
    MainloopState state;
    RowLseDelta lse_delta;
    // The warp's rows of the stationary tiles, if the config keeps them in registers.
    RegisterOperand<kType, Pipelines::StationaryQkTile::kColumns> qk;
    RegisterOperand<kType, Pipelines::StationaryVdoTile::kColumns> vdo;
    Accumulator<Pipelines::StationaryQkTile::kColumns> acc_dQK;
    Accumulator<Pipelines::StationaryVdoTile::kColumns> acc_dV;
    DsRowSums<kType, Frag> dS_row_sums;

    FMHA_DEVICE Block block() const { return blocks.at(state.position); }
  };

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    char* shared = kAccumulatesDq || kTransposes ? ptx::unclustered_shared() : ptx::dynamic_shared();
    BackwardSm90 self(params, *reinterpret_cast<typename Pipelines::Storage*>(shared));
    self.pipelines_.run([&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE BackwardSm90(const Params& params, typename Pipelines::Storage& shared)
      : job_(params.job), shared_(shared), pipelines_(params, shared) {}

  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const bool large_scores = has_large_scores(job_);
    Consumer self{warp, consumer, PingPong<kConsumers>(consumer), large_scores,
                  Dq(shared_.dq_accum(), shared_.dq_accum_barriers, consumer)};
    for (WorkTile work = pipelines_.scheduler.receive(); work.exists();
         work = pipelines_.scheduler.receive()) {
      const int first_row = work.tile * kStationaryRows + warp * fragment::kWarpRows;
      const auto blocks = pipelines_.blocks_of(work);
      Tile tile{.work = work,
                .first_row = first_row,
                .mask = {job_.band_of<kFeatures, kPass>(work), {first_row, first_row + fragment::kWarpRows}},
                .scale = job_.extras.scale_of<kFeatures>(work.batch, job_.scale),
                .blocks = blocks,
                .mainloop = job_.mainloop_of(kPass, blocks.positions),
                .state = job_.mainloop_start(kPass, work, blocks.positions)};
      if constexpr (!kKvStationary)
        tile.lse_delta.load(job_.scratch.lse_delta_of(work.batch, work.head), first_row);
      const bool has_steps = tile.state.steps_left > 0;
      if constexpr (kAccumulatesDq) {
        if (has_steps) one_turn_steps(self, tile);
        epilogue(tile);  // First, since the last dQ would only queue behind the other consumer's turn.
        if (has_steps) last_dQ(self);
      } else {
        if (has_steps) two_turn_steps(self, tile);
        epilogue(tile);
      }
    }
  }

  FMHA_DEVICE void epilogue(Tile& tile) const {
    const WorkTile work = tile.work;
    if constexpr (kComputesDv) {
      store_gradient<kType, kPass, kConfig.value_dim>(job_.value_gradient, job_, work, tile.first_row, 0,
                                                      tile.acc_dV, value_gradient_scale<kFeatures>(job_));
    }
    if constexpr (kCentersRows) {
      tile.dS_row_sums.remove_center(Center(job_, work.batch, job_.first_streamed_head(kPass, work)),
                                     tile.acc_dQK, 0);
    }
    if constexpr (kComputesDqk) {
      store_gradient<kType, kPass, kConfig.head_dim>(job_.qk_gradient, job_, work, tile.first_row, 0,
                                                     tile.acc_dQK, tile.scale);
    }
    if constexpr (kIsShiftPass) tile.dS_row_sums.store(job_, work, tile.first_row);
  }

  FMHA_DEVICE void wait_for_stationary(const Consumer& self, Tile& tile) {
    const auto take = [&](auto& pipeline, auto& registers) {
      pipeline.current().read(registers, self.warp * fragment::kWarpRows);
      ptx::fence_async_proxy_as_warp(), pipeline.release();
    };
    pipelines_.stationary_qk.wait();
    if constexpr (kNeedsDs) pipelines_.stationary_vdo.wait();
    if constexpr (kConfig.qk_in_registers) take(pipelines_.stationary_qk, tile.qk);
    if constexpr (kConfig.vdo_in_registers) take(pipelines_.stationary_vdo, tile.vdo);
  }

  // Starts S or, for kDelta, dP.
  template <lse_delta::Kind kKind>
  FMHA_DEVICE void start_scores(const Consumer& self, const Tile& tile, Scores& acc) const {
    const auto start = [&](const auto& stationary, const auto& streamed) {
      start_mma(acc, stationary, streamed.current().view().transposed(), false, [&] {
        if constexpr (kConfig.addends)
          shared_.selectors.add(acc, shared_.lse_delta[pipelines_.streamed_qk.stage()], kKind);
      });
    };
    const auto own_rows = [&](const auto& stationary) {
      constexpr int kRows = fragment::kWarpgroupRows;
      const auto rows = stationary.current().view().template rows<kRows>(self.index * kRows);
      return kTransposes ? rows.opaque() : rows;  // TF32 has twice as many descriptors.
    };
    if constexpr (kKind == lse_delta::kLse && kConfig.qk_in_registers) {
      start(tile.qk, pipelines_.streamed_qk);
    } else if constexpr (kKind == lse_delta::kLse) {
      start(own_rows(pipelines_.stationary_qk), pipelines_.streamed_qk);
    } else if constexpr (kConfig.vdo_in_registers) {
      start(tile.vdo, pipelines_.streamed_vdo);
    } else {
      start(own_rows(pipelines_.stationary_vdo), pipelines_.streamed_vdo);
    }
  }

  // Where the gradients' GEMMs get the streamed tiles.
  FMHA_DEVICE auto& gradient_qk() {
    if constexpr (kTransposes) {
      return pipelines_.transposed_qk;
    } else {
      return pipelines_.streamed_qk;
    }
  }
  FMHA_DEVICE auto& gradient_vdo() {
    if constexpr (kTransposes) {
      return pipelines_.transposed_vdo;
    } else {
      return pipelines_.streamed_vdo;
    }
  }

  // After the softmax, which is the last to need the streamed stage, for its LSE and delta.
  FMHA_DEVICE void change_to_transposed() {
    pipelines_.streamed_qk.release();
    pipelines_.transposed_qk.wait();
    if constexpr (kComputesDv) pipelines_.transposed_vdo.wait();
  }

  // What is left to subtract after `start_scores`.
  FMHA_DEVICE auto read(const Tile& tile, lse_delta::Kind kind) const {
    if constexpr (kConfig.addends) {
      return [](int, int) { return 0.f; };
    } else if constexpr (kKvStationary) {
      return shared_.lse_delta[pipelines_.streamed_qk.stage()].read(kind);
    } else {
      return tile.lse_delta.read(kind);
    }
  }

  FMHA_DEVICE int query_head(const Tile& tile) const {
    return job_.query_head(kPass, tile.work, tile.state.gqa_head);
  }

  FMHA_DEVICE Frag fragment_of(const Tile& tile) const {
    return {job_.extras, tile.work.batch, query_head(tile), tile.first_row};
  }

  // With large scores, the addends are left out.
  FMHA_DEVICE void subtract_delta(const Tile& tile, Scores& acc_dP) const {
    const float* of_head = job_.scratch.lse_delta_of(tile.work.batch, query_head(tile));
    float delta;
#pragma unroll
    for (int slot = 0; slot < kBlockRows / 4; ++slot) {
      const int query = tile.block().index * kBlockRows + least(slot * 4 + ptx::lane(), kBlockRows - 1);
      if (slot % 8 == 0) delta = of_head[lse_delta::offset(lse_delta::kDelta, query)];
      const float own = ptx::shuffle(delta, fragment::column(ptx::lane(), slot % 8));
      acc_dP.x[fragment::element(0, slot)] -= own, acc_dP.x[fragment::element(1, slot)] -= own;
    }
  }

  // With all five GEMMs. In its turn a consumer starts dQ, dK, dV and the next step's S and dP, which take
  // longer than the other's softmax. dQ needs both consumers' dS, so the first consumer's is one step late.
  FMHA_DEVICE void one_turn_steps(Consumer& self, Tile& tile) {
    static_assert(kComputesDv && kConfig.streamed_vdo_stages > 1, "a turn uses two blocks of dO");
    KeyBiases<Frag> key_biases(fragment_of(tile), {});  // They depend on the head, but not on the block.
    Scores acc_S, acc_dP;
    typename Dq::AccDq acc_dQ;
    wait_for_stationary(self, tile);
    pipelines_.streamed_qk.wait(), pipelines_.streamed_vdo.wait();
    self.ping_pong.wait();
    start_scores<lse_delta::kLse>(self, tile, acc_S), start_scores<lse_delta::kDelta>(self, tile, acc_dP);
    self.ping_pong.signal_next();
    if constexpr (kCentersTile)
      shared_.centering.write(shared_.centered_keys(), pipelines_.stationary_qk.current(), self.warp);
    auto bias = pipelines_.bias.take(self.warp);
    wait_for_mma<0>(acc_S, acc_dP);

#pragma unroll 1
    for (bool has_dQ = self.index > 0;; has_dQ = true) {
      const bool last = tile.state.steps_left == 1;
      if (last) pipelines_.stationary_vdo.release();
      if (last && kCentersTile) pipelines_.stationary_qk.release();
      Operand P, dS;
      SoftmaxGradient<kType, Frag> softmax_grad(job_, fragment_of(tile), tile.block(), tile.scale,
                                                key_biases);
      if (kConfig.addends && self.large_scores) subtract_delta(tile, acc_dP);
      softmax_grad.recompute_log_P(acc_S, read(tile, lse_delta::kLse), tile.mask, self.large_scores, bias);
      acc_S.for_each([](float& x, int, int) { x = ptx::exp2(x); });
      softmax_grad.compute_dS(acc_dP, acc_S, read(tile, lse_delta::kDelta));
      dS.assign(acc_dP), fence_operand(dS);
      P.assign(acc_S), fence_operand(P);
      if constexpr (kLacksRegisters) compute_now(P);
      self.dq.store_dS(dS, self.warp);  // Its fence also covers the reads of the LSE and delta.
      if (last && self.index > 0) ptx::named_arrive(kLastDsBarrier, kConsumers * kWarpgroupSize);

      self.ping_pong.wait();
      if (has_dQ) {
        self.dq.start_dQ(acc_dQ, keys_for_dQ());
        start_mma(tile.acc_dQK, dS, pipelines_.streamed_qk.current().view(), true);
        self.dq.template hand_off<1>(acc_dQ, self.warp);
      } else {
        start_mma(tile.acc_dQK, dS, pipelines_.streamed_qk.current().view(), true);
      }
      start_mma(tile.acc_dV, P, pipelines_.streamed_vdo.current().view(), true);
      if (last) break;
      wait_for_mma<1>(tile.acc_dQK);
      pipelines_.streamed_qk.release(), pipelines_.streamed_qk.wait();
      start_scores<lse_delta::kLse>(self, tile, acc_S);
      pipelines_.streamed_vdo.wait_for_next();
      wait_for_mma<1>(tile.acc_dV);
      pipelines_.streamed_vdo.release();
      start_scores<lse_delta::kDelta>(self, tile, acc_dP);
      self.ping_pong.signal_next();
      tile.mainloop.advance(tile.state);
      if (job_.group > 1) key_biases = {fragment_of(tile), {}};
      bias = pipelines_.bias.take(self.warp);
      wait_for_mma<0>(acc_S, acc_dP);
    }

    self.ping_pong.signal_next();
    wait_for_mma<0>(tile.acc_dQK, tile.acc_dV);
    pipelines_.streamed_qk.release(), pipelines_.streamed_vdo.release();
  }

  FMHA_DEVICE auto keys_for_dQ() const {
    return (kCentersTile ? shared_.centered_keys() : pipelines_.stationary_qk.current()).view();
  }

  FMHA_DEVICE void last_dQ(Consumer& self) {
    if (self.index == 0) {
      typename Dq::AccDq acc_dQ;
      ptx::named_sync(kLastDsBarrier, kConsumers * kWarpgroupSize);
      self.dq.start_dQ(acc_dQ, keys_for_dQ());
      self.dq.template hand_off<0>(acc_dQ, self.warp);
    }
    if constexpr (!kCentersTile) pipelines_.stationary_qk.release();
  }

  // With fewer GEMMs there is one turn for S and dP and, except in the shift pass, one for the gradients.
  FMHA_DEVICE void two_turn_steps(Consumer& self, Tile& tile) {
    wait_for_stationary(self, tile);
#pragma unroll 1
    for (; tile.state.steps_left > 0; tile.mainloop.advance(tile.state)) {
      const bool last = tile.state.steps_left == 1;
      SoftmaxGradient<kType, Frag> softmax_grad(job_, fragment_of(tile), tile.block(), tile.scale);
      Scores acc_S, acc_dP;
      Operand P, dS;
      pipelines_.streamed_qk.wait();
      const auto streamed_qk = gradient_qk().current().view();
      const auto streamed_vdo = gradient_vdo().current().view();
      const auto lse = read(tile, lse_delta::kLse);  // Later, it would queue behind the GEMMs' reads.
      self.ping_pong.wait();
      start_scores<lse_delta::kLse>(self, tile, acc_S);
      if constexpr (kNeedsDs)
        pipelines_.streamed_vdo.wait(), start_scores<lse_delta::kDelta>(self, tile, acc_dP);
      self.ping_pong.signal_next();

      const auto bias = pipelines_.bias.take(self.warp);
      wait_for_mma<kNeedsDs>(acc_S);
      if (last && !kConfig.qk_in_registers) pipelines_.stationary_qk.release();
      Scores raw_S;
      if constexpr (kFeatures.scale_gradient) raw_S = acc_S;
      softmax_grad.recompute_P(acc_S, lse, tile.mask, self.large_scores, bias);

      if constexpr (kNeedsDs) {
        wait_for_mma<0>(acc_dP);
        const auto delta = read(tile, lse_delta::kDelta);
        if (last && !kConfig.vdo_in_registers) pipelines_.stationary_vdo.release();
        if constexpr (!kComputesDv || kTransposes) pipelines_.streamed_vdo.release();
        if constexpr (kIsShiftPass) {
          pipelines_.streamed_qk.release();
          tile.dS_row_sums.add(softmax_grad, acc_dP, acc_S, raw_S, delta);
          continue;
        }
        softmax_grad.compute_dS(acc_dP, acc_S, delta);
        dS.assign(acc_dP);
        if constexpr (kCentersRows) tile.dS_row_sums.add_rounded(dS);
        fence_operand(dS);
      } else {
        ptx::fence_async_proxy_as_warp();  // For the reads of the LSE.
        pipelines_.streamed_qk.release();
        softmax_grad.drop(acc_S);
        pipelines_.streamed_vdo.wait();
      }
      if constexpr (kComputesDv) P.assign(acc_S), fence_operand(P);
      if constexpr (kLacksRegisters) compute_now(P), compute_now(dS);
      if constexpr (kKvStationary && kComputesDqk) ptx::fence_async_proxy_as_warp();
      if constexpr (kTransposes) change_to_transposed();

      self.ping_pong.wait();
      if constexpr (kComputesDv) start_mma(tile.acc_dV, P, streamed_vdo, true);
      if constexpr (kComputesDqk) start_mma(tile.acc_dQK, dS, streamed_qk, true);
      self.ping_pong.signal_next();
      if constexpr (kComputesDv) wait_for_mma<kComputesDqk>(tile.acc_dV), gradient_vdo().release();
      if constexpr (kComputesDqk) wait_for_mma<0>(tile.acc_dQK), gradient_qk().release();
    }
  }

  const BackwardJob& job_;
  typename Pipelines::Storage& shared_;
  Pipelines pipelines_;
};

}  // namespace fmha
