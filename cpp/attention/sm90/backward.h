// The backward kernel for Hopper; docs/internals/backward-kernel.md explains its passes and its schedule.
#pragma once

#include "attention/sm90/addends.h"
#include "attention/sm90/bias.h"
#include "attention/sm90/centered_keys.h"
#include "attention/sm90/config.h"
#include "attention/sm90/dq_writer.h"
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
  // Packing P early then keeps ptxas from serialising the wgmmas. Elsewhere it only lengthens the softmax.
  static constexpr bool kLacksRegisters =
      kAccumulatesDq ? !kConfig.addends && greatest(kConfig.head_dim, kConfig.value_dim) > 64
                     : kComputesDv && kComputesDqk && kConfig.head_dim + kConfig.value_dim > 256;
  static constexpr int kLastDsBarrier = PingPong<kConsumers>::kFirstFreeBarrier;

  using StationaryQkTile = SharedTile<kType, kStationaryRows, kConfig.head_dim>;
  using StationaryVdoTile = SharedTile<kType, kStationaryRows, kConfig.value_dim>;
  using StreamedQkTile = SharedTile<kType, kBlockRows, kConfig.head_dim>;
  using StreamedVdoTile = SharedTile<kType, kBlockRows, kConfig.value_dim>;
  using Frag = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;
  using Biases = BiasPipeline<Frag, kStationaryRows>;
  using Centered = CenteredKeys<kType, kStationaryRows, kConfig.head_dim>;
  using Dq = DqAccumulator<kConfig>;
  using Scores = typename Frag::Scores;
  using Center = KeyCenter<kType, kConfig.head_dim>;

  struct Storage {
    StreamedQkTile streamed_qk[kConfig.kStreamedQkStages];
    StreamedVdoTile streamed_vdo[kConfig.streamed_vdo_stages];
    // The bias, the stationary V or dO, the centered keys and dQ's buffers, in the kernels that have them. As
    // members they would each take a swizzle period even when absent. An array cannot be empty, hence the 16.
    static constexpr int kCenteredAt = Biases::kBytes + kNeedsDs * sizeof(StationaryVdoTile),
                         kDqAccumAt = kCenteredAt + kCentersTile * sizeof(StationaryQkTile);
    char optional[kDqAccumAt + kAccumulatesDq * sizeof(typename Dq::Storage) + 16];
    Conditional<kConfig.addends, AddendSelectors, char> selectors;
    Conditional<kConfig.addends, ColumnAddends<kBlockRows>, ColumnLseDelta<kBlockRows>>
        lse_delta[kConfig.kStreamedQkStages];
    PipelineBarriers<kConfig.stationary_qk_stages> stationary_qk_barriers;
    PipelineBarriers<1> stationary_vdo_barriers;
    PipelineBarriers<kConfig.kStreamedQkStages> streamed_qk_barriers;
    PipelineBarriers<kConfig.streamed_vdo_stages> streamed_vdo_barriers;
    typename Dq::Barriers dq_accum_barriers;
    Releaser releaser;
    typename Biases::Barriers bias_barriers;
    TileScheduler::Storage scheduler;
    Conditional<kCentersTile, Centered, char> centering;
    // Last, since compute-sanitizer ignores the zero strides of the addends' operands, and checks 4 KiB from
    // each.
    StationaryQkTile stationary_qk[kConfig.stationary_qk_stages];

    FMHA_DEVICE auto& stationary_vdo() {
      return reinterpret_cast<StationaryVdoTile(&)[1]>(optional[Biases::kBytes]);
    }
    FMHA_DEVICE auto& centered_keys() { return reinterpret_cast<StationaryQkTile&>(optional[kCenteredAt]); }
    FMHA_DEVICE auto& dq_accum() { return reinterpret_cast<typename Dq::Storage&>(optional[kDqAccumAt]); }
  };
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());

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
    Accumulator<StationaryQkTile::kColumns> acc_dQK;
    Accumulator<StationaryVdoTile::kColumns> acc_dV;
    DsRowSums<kType, Frag> dS_row_sums;

    FMHA_DEVICE Block block() const { return blocks.at(state.position); }
  };

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    char* shared = kAccumulatesDq ? ptx::unclustered_shared() : ptx::dynamic_shared();
    BackwardSm90 self(params, *reinterpret_cast<Storage*>(shared));
    run_warp_specialized<kConsumers>([&] { self.init(); }, [&] { self.produce(); },
                                     [&](int warp) { self.consume(warp); },
                                     [&](int helper) { self.write_dq(helper); });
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
        pipeline_bias_(shared.optional, shared.bias_barriers) {}

  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    shared_.stationary_qk_barriers.init(kWarps);
    shared_.stationary_vdo_barriers.init(kWarps);
    shared_.streamed_qk_barriers.init(kWarps);
    shared_.streamed_vdo_barriers.init(kWarps);
    if constexpr (kAccumulatesDq) shared_.dq_accum_barriers.init(), shared_.releaser.init();
    if constexpr (kConfig.addends) shared_.selectors.init(job_.scratch.header->has_large_scores);
    shared_.bias_barriers.init(kWarps);
    shared_.scheduler.barriers.init(kWarps + kAccumulatesDq * kConsumers);
  }

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    const auto blocks = job_.blocks_of<kFeatures, kPass>(work, kStationaryRows, kBlockRows);
    if constexpr (kConfig.rotates) {
      return RotatedBlocks{blocks.positions,
                           floor_div(work.tile * blocks.positions.size(), job_.schedule.tiles)};
    } else {
      return blocks;
    }
  }

  FMHA_DEVICE void produce() {
    scheduler_.produce<kPass.in_order>(
        [&](int index) { return job_.tile_at<kFeatures, kPass>(index); }, job_.tile_counter,
        [&](WorkTile work, auto prefetch_next) {
          const auto blocks = blocks_of(work);
          const Mainloop mainloop = job_.mainloop_of(kPass, blocks.positions);
          MainloopState state = job_.mainloop_start(kPass, work, blocks.positions);
          if (state.steps_left <= 1) prefetch_next();
          if (state.steps_left == 0) return;
          const Band band = job_.band_of<kFeatures, kPass>(work);
          const SideMapRows<kFeatures> stationary(job_.stationary_batches, params_.stationary_extents,
                                                  work.batch, band.rows);
          const SideMapRows<kFeatures> streamed(job_.streamed_batches, params_.streamed_extents, work.batch,
                                                band.columns);
          const int stationary_row = work.tile * kStationaryRows + stationary.qk.shift,
                    stationary_head = job_.stationary_head(kPass, work);
          const int first_head = job_.first_streamed_head(kPass, work);
          const auto load_step = [&] {
            const int block = blocks.at(state.position).index;
            load_streamed(work.batch, streamed, block * kBlockRows, first_head + state.gqa_head);
            const int matrix =
                Biases::matrix(job_.extras, work.batch, job_.query_head(kPass, work, state.gqa_head));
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
          stationary_qk_.fill([&](StationaryQkTile& tile, ptx::Mbarrier& full) {
            full.arrive_expect_tx(sizeof(tile) + kCentersTile * Centered::kCenterBytes);
            if constexpr (kCentersTile) shared_.centering.load({job_, work.batch, stationary_head}, full);
            tile.load(params_.stationary_qk, stationary.qk.batch, stationary_row,
                      stationary.qk.head(stationary_head), full);
          });
#pragma unroll 1
          for (mainloop.advance(state); state.steps_left > 0; mainloop.advance(state)) {
            if (state.steps_left == 1) prefetch_next();
            load_step();
          }
        });
  }

  FMHA_DEVICE void load_streamed(int batch, SideMapRows<kFeatures> rows, int row, int head) {
    auto& lse_delta = shared_.lse_delta[streamed_qk_.stage()];
    streamed_qk_.fill([&](StreamedQkTile& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(sizeof(tile) + kKvStationary * sizeof(lse_delta));
      tile.load(params_.streamed_qk, rows.qk.batch, row + rows.qk.shift, rows.qk.head(head), full);
      if constexpr (kKvStationary) {
        ptx::tma_load_bytes(&lse_delta, lse_delta.source(job_.scratch, batch, head, row), sizeof(lse_delta),
                            full);
      }
    });
    streamed_vdo_.load(params_.streamed_vdo, rows.vdo.batch, row + rows.vdo.shift, rows.vdo.head(head));
  }

  // A writer follows its consumer's steps, and the last helper serves both.
  FMHA_DEVICE void write_dq(int helper) {
    if constexpr (kAccumulatesDq) {
      static_assert(!kPass.in_order || !kFeatures.has_block_mask(), "a block's tiles must be consecutive");
      if (helper == kConsumers) return shared_.releaser.run();
      DqWriter<kConfig> writer(shared_.dq_accum(), shared_.dq_accum_barriers, shared_.releaser, helper);
      for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
        const auto blocks = blocks_of(work);
        const Span before = kPass.in_order && work.tile > 0
                                ? blocks_of({work.tile - 1, work.head, work.batch}).positions
                                : Span{};
        const Mainloop mainloop = job_.mainloop_of(kPass, blocks.positions);
#pragma unroll 1
        for (MainloopState state = job_.mainloop_start(kPass, work, blocks.positions); state.steps_left > 0;
             mainloop.advance(state)) {
          const int head = job_.query_head(kPass, work, state.gqa_head),
                    block = blocks.at(state.position).index;
          writer.write(job_.scratch, {work.tile, head, work.batch}, block, before.contains(block));
        }
        writer.finish_tile(job_.scratch, work.batch, job_.first_streamed_head(kPass, work));
      }
      writer.finish();
    }
  }

  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const bool large_scores = has_large_scores(job_);
    Consumer self{warp, consumer, PingPong<kConsumers>(consumer), large_scores,
                  Dq(shared_.dq_accum(), shared_.dq_accum_barriers, consumer)};
    for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
      const int first_row = work.tile * kStationaryRows + warp * fragment::kWarpRows;
      const auto blocks = blocks_of(work);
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

  // Starts S or, for kDelta, dP.
  template <lse_delta::Kind kKind>
  FMHA_DEVICE void start_scores(const Consumer& self, Scores& acc) const {
    const auto start = [&](const auto& stationary, const auto& streamed) {
      constexpr int kRows = fragment::kWarpgroupRows;
      start_mma(acc, stationary.view().template rows<kRows>(self.index * kRows), streamed.view().transposed(),
                false, [&] {
                  if constexpr (kConfig.addends)
                    shared_.selectors.add(acc, shared_.lse_delta[streamed_qk_.stage()], kKind);
                });
    };
    if constexpr (kKind == lse_delta::kLse) {
      start(stationary_qk_.current(), streamed_qk_.current());
    } else {
      start(stationary_vdo_.current(), streamed_vdo_.current());
    }
  }

  // What is left to subtract after `start_scores`.
  FMHA_DEVICE auto read(const Tile& tile, lse_delta::Kind kind) const {
    if constexpr (kConfig.addends) {
      return [](int, int) { return 0.f; };
    } else if constexpr (kKvStationary) {
      return shared_.lse_delta[streamed_qk_.stage()].read(kind);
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
    stationary_qk_.wait(), stationary_vdo_.wait(), streamed_qk_.wait(), streamed_vdo_.wait();
    self.ping_pong.wait();
    start_scores<lse_delta::kLse>(self, acc_S), start_scores<lse_delta::kDelta>(self, acc_dP);
    self.ping_pong.signal_next();
    if constexpr (kCentersTile)
      shared_.centering.write(shared_.centered_keys(), stationary_qk_.current(), self.warp);
    auto bias = pipeline_bias_.take(self.warp);
    wait_for_mma<0>(acc_S, acc_dP);

#pragma unroll 1
    for (bool has_dQ = self.index > 0;; has_dQ = true) {
      const bool last = tile.state.steps_left == 1;
      if (last) stationary_vdo_.release();
      if (last && kCentersTile) stationary_qk_.release();
      FragmentA<kType, kBlockRows> P, dS;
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
        start_mma(tile.acc_dQK, dS, streamed_qk_.current().view(), true);
        self.dq.template hand_off<1>(acc_dQ, self.warp);
      } else {
        start_mma(tile.acc_dQK, dS, streamed_qk_.current().view(), true);
      }
      start_mma(tile.acc_dV, P, streamed_vdo_.current().view(), true);
      if (last) break;
      wait_for_mma<1>(tile.acc_dQK);
      streamed_qk_.release(), streamed_qk_.wait();
      start_scores<lse_delta::kLse>(self, acc_S);
      streamed_vdo_.wait_for_next();
      wait_for_mma<1>(tile.acc_dV);
      streamed_vdo_.release();
      start_scores<lse_delta::kDelta>(self, acc_dP);
      self.ping_pong.signal_next();
      tile.mainloop.advance(tile.state);
      if (job_.group > 1) key_biases = {fragment_of(tile), {}};
      bias = pipeline_bias_.take(self.warp);
      wait_for_mma<0>(acc_S, acc_dP);
    }

    self.ping_pong.signal_next();
    wait_for_mma<0>(tile.acc_dQK, tile.acc_dV);
    streamed_qk_.release(), streamed_vdo_.release();
  }

  FMHA_DEVICE auto keys_for_dQ() const {
    return (kCentersTile ? shared_.centered_keys() : stationary_qk_.current()).view();
  }

  FMHA_DEVICE void last_dQ(Consumer& self) {
    if (self.index == 0) {
      typename Dq::AccDq acc_dQ;
      ptx::named_sync(kLastDsBarrier, kConsumers * kWarpgroupSize);
      self.dq.start_dQ(acc_dQ, keys_for_dQ());
      self.dq.template hand_off<0>(acc_dQ, self.warp);
    }
    if constexpr (!kCentersTile) stationary_qk_.release();
  }

  // With fewer GEMMs there is one turn for S and dP and, except in the shift pass, one for the gradients.
  FMHA_DEVICE void two_turn_steps(Consumer& self, Tile& tile) {
    stationary_qk_.wait();
    if constexpr (kNeedsDs) stationary_vdo_.wait();
#pragma unroll 1
    for (; tile.state.steps_left > 0; tile.mainloop.advance(tile.state)) {
      const bool last = tile.state.steps_left == 1;
      SoftmaxGradient<kType, Frag> softmax_grad(job_, fragment_of(tile), tile.block(), tile.scale);
      Scores acc_S, acc_dP;
      FragmentA<kType, kBlockRows> P, dS;
      const auto streamed_qk = streamed_qk_.wait().view();
      const auto streamed_vdo = streamed_vdo_.current().view();
      const auto lse = read(tile, lse_delta::kLse);  // Later, it would queue behind the GEMMs' reads.
      self.ping_pong.wait();
      start_scores<lse_delta::kLse>(self, acc_S);
      if constexpr (kNeedsDs) streamed_vdo_.wait(), start_scores<lse_delta::kDelta>(self, acc_dP);
      self.ping_pong.signal_next();

      const auto bias = pipeline_bias_.take(self.warp);
      wait_for_mma<kNeedsDs>(acc_S);
      if (last) stationary_qk_.release();
      Scores raw_S;
      if constexpr (kFeatures.scale_gradient) raw_S = acc_S;
      softmax_grad.recompute_P(acc_S, lse, tile.mask, self.large_scores, bias);

      if constexpr (kNeedsDs) {
        wait_for_mma<0>(acc_dP);
        const auto delta = read(tile, lse_delta::kDelta);
        if (last) stationary_vdo_.release();
        if constexpr (!kComputesDv) streamed_vdo_.release();
        if constexpr (kIsShiftPass) {
          streamed_qk_.release();
          tile.dS_row_sums.add(softmax_grad, acc_dP, acc_S, raw_S, delta);
          continue;
        }
        softmax_grad.compute_dS(acc_dP, acc_S, delta);
        dS.assign(acc_dP);
        if constexpr (kCentersRows) tile.dS_row_sums.add_rounded(dS);
        fence_operand(dS);
      } else {
        ptx::fence_async_proxy_as_warp();  // For the reads of the LSE.
        streamed_qk_.release();
        softmax_grad.drop(acc_S);
        streamed_vdo_.wait();
      }
      if constexpr (kComputesDv) P.assign(acc_S), fence_operand(P);
      if constexpr (kLacksRegisters) compute_now(P), compute_now(dS);
      if constexpr (kKvStationary && kComputesDqk) ptx::fence_async_proxy_as_warp();

      self.ping_pong.wait();
      if constexpr (kComputesDv) start_mma(tile.acc_dV, P, streamed_vdo, true);
      if constexpr (kComputesDqk) start_mma(tile.acc_dQK, dS, streamed_qk, true);
      self.ping_pong.signal_next();
      if constexpr (kComputesDv) wait_for_mma<kComputesDqk>(tile.acc_dV), streamed_vdo_.release();
      if constexpr (kComputesDqk) wait_for_mma<0>(tile.acc_dQK), streamed_qk_.release();
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  Storage& shared_;
  TileScheduler scheduler_;
  Pipeline<StationaryQkTile, kConfig.stationary_qk_stages> stationary_qk_;
  Pipeline<StationaryVdoTile, 1> stationary_vdo_;
  Pipeline<StreamedQkTile, kConfig.kStreamedQkStages> streamed_qk_;
  Pipeline<StreamedVdoTile, kConfig.streamed_vdo_stages> streamed_vdo_;
  Biases pipeline_bias_;
};

}  // namespace fmha
