// The backward kernel's shared memory and pipelines, and the warps that move its data: the producer, which
// loads, and the helpers, which write dQ or, in TF32, transpose the streamed tiles.
#pragma once

#include "attention/sm90/backward/addends.h"
#include "attention/sm90/backward/centered_keys.h"
#include "attention/sm90/backward/dq_writer.h"
#include "attention/sm90/backward_config.h"
#include "attention/sm90/bias.h"
#include "tile/tf32_operands.h"
#include "tile/tile_scheduler.h"
#include "tile/warp_specialization.h"

namespace fmha {

template <Sm90BackwardConfig kConfig>
class BackwardPipelines {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = kConfig.kConsumers, kStationaryRows = kConfig.kStationaryRows,
                       kBlockRows = kConfig.block_rows;
  static constexpr bool kKvStationary = kPass.kv_stationary(), kAccumulatesDq = kPass.accumulates_dq();
  static constexpr bool kNeedsDs = kPass.needs_score_gradient(), kCentersTile = kConfig.centers_tile();
  static constexpr bool kTransposesQk = kConfig.transposed_stages > 0,
                        kTransposesVdo = kTransposesQk && kPass.value_gradient;
  static constexpr int kTransposedStages = greatest(kConfig.transposed_stages, 1),
                       kHelpers = kWarpgroupWarps - 1;
  // A transposing warp has 16 words in flight.
  static constexpr int kProducerRegisters = kTransposesQk ? 40 : sm90::producer_registers(kConsumers);

 public:
  using StationaryQkTile = SharedTile<kType, kStationaryRows, kConfig.head_dim>;
  using StationaryVdoTile = SharedTile<kType, kStationaryRows, kConfig.value_dim>;
  using StreamedQkTile = SharedTile<kType, kBlockRows, kConfig.head_dim>;
  using StreamedVdoTile = SharedTile<kType, kBlockRows, kConfig.value_dim>;
  using TransposedQkTile = TransposedTile<kBlockRows, kConfig.head_dim>;
  using TransposedVdoTile = TransposedTile<kBlockRows, kConfig.value_dim>;
  using Frag = ScoreFragment<kFeatures, kBlockRows, kKvStationary>;
  using Biases = BiasPipeline<Frag, kStationaryRows>;
  using Centered = CenteredKeys<kType, kStationaryRows, kConfig.head_dim>;
  using Dq = DqAccumulator<kConfig>;

  struct Storage {
    StreamedQkTile streamed_qk[kConfig.kStreamedQkStages];
    StreamedVdoTile streamed_vdo[kConfig.streamed_vdo_stages];
    // The bias, the stationary V or dO, the centered keys, the transposed tiles and dQ's buffers, in the
    // kernels that have them. As members they would each take a swizzle period even when absent. An array
    // cannot be empty, hence the 16.
    static constexpr int kCenteredAt = Biases::kBytes + kNeedsDs * sizeof(StationaryVdoTile),
                         kTransposedQkAt = kCenteredAt + kCentersTile * sizeof(StationaryQkTile),
                         kTransposedVdoAt =
                             kTransposedQkAt + kTransposesQk * kTransposedStages * sizeof(TransposedQkTile),
                         kDqAccumAt = kTransposedVdoAt +
                                      kTransposesVdo * kTransposedStages * sizeof(TransposedVdoTile);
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
    PipelineBarriers<kTransposedStages> transposed_qk_barriers, transposed_vdo_barriers;
    // Last, since compute-sanitizer ignores the zero strides of the addends' operands, and checks 4 KiB from
    // each.
    StationaryQkTile stationary_qk[kConfig.stationary_qk_stages];

    FMHA_DEVICE auto& stationary_vdo() {
      return reinterpret_cast<StationaryVdoTile(&)[1]>(optional[Biases::kBytes]);
    }
    FMHA_DEVICE auto& centered_keys() { return reinterpret_cast<StationaryQkTile&>(optional[kCenteredAt]); }
    FMHA_DEVICE auto& transposed_qk() {
      return reinterpret_cast<TransposedQkTile(&)[kTransposedStages]>(optional[kTransposedQkAt]);
    }
    FMHA_DEVICE auto& transposed_vdo() {
      return reinterpret_cast<TransposedVdoTile(&)[kTransposedStages]>(optional[kTransposedVdoAt]);
    }
    FMHA_DEVICE auto& dq_accum() { return reinterpret_cast<typename Dq::Storage&>(optional[kDqAccumAt]); }
  };
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());

  FMHA_DEVICE BackwardPipelines(const Sm90BackwardParams& params, Storage& shared)
      : scheduler(shared.scheduler),
        stationary_qk(shared.stationary_qk, shared.stationary_qk_barriers),
        stationary_vdo(shared.stationary_vdo(), shared.stationary_vdo_barriers),
        streamed_qk(shared.streamed_qk, shared.streamed_qk_barriers),
        streamed_vdo(shared.streamed_vdo, shared.streamed_vdo_barriers),
        transposed_qk(shared.transposed_qk(), shared.transposed_qk_barriers),
        transposed_vdo(shared.transposed_vdo(), shared.transposed_vdo_barriers),
        bias(shared.optional, shared.bias_barriers),
        params_(params),
        job_(params.job),
        shared_(shared) {}

  // Gives each warp of the thread block its role.
  template <class Consume>
  FMHA_DEVICE void run(Consume consume) {
    run_warp_specialized<kConsumers, kProducerRegisters>(
        [&] { init(); }, [&] { produce(); }, consume,
        [&](int helper) { write_dq(helper), transpose(helper); });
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

  TileScheduler scheduler;
  Pipeline<StationaryQkTile, kConfig.stationary_qk_stages> stationary_qk;
  Pipeline<StationaryVdoTile, 1> stationary_vdo;
  Pipeline<StreamedQkTile, kConfig.kStreamedQkStages> streamed_qk;
  Pipeline<StreamedVdoTile, kConfig.streamed_vdo_stages> streamed_vdo;
  Pipeline<TransposedQkTile, kTransposedStages> transposed_qk;
  Pipeline<TransposedVdoTile, kTransposedStages> transposed_vdo;
  Biases bias;

 private:
  FMHA_DEVICE void init() {
    constexpr int kWarps = kConsumers * kWarpgroupWarps;
    shared_.stationary_qk_barriers.init(kWarps);
    shared_.stationary_vdo_barriers.init(kWarps);
    shared_.streamed_qk_barriers.init(kWarps + kTransposesQk * kHelpers);
    shared_.streamed_vdo_barriers.init(kWarps + kTransposesVdo * kHelpers);
    if constexpr (kTransposesQk) shared_.transposed_qk_barriers.init(kWarps, kHelpers);
    if constexpr (kTransposesVdo) shared_.transposed_vdo_barriers.init(kWarps, kHelpers);
    if constexpr (kAccumulatesDq) shared_.dq_accum_barriers.init(), shared_.releaser.init();
    if constexpr (kConfig.addends) shared_.selectors.init(job_.scratch.header->has_large_scores);
    shared_.bias_barriers.init(kWarps);
    shared_.scheduler.barriers.init(kWarps + kAccumulatesDq * kConsumers + kTransposesQk * kHelpers);
  }

  FMHA_DEVICE void produce() {
    scheduler.produce<kPass.in_order>(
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
            bias.load(params_.bias, matrix, work.tile, block);
          };
          // The stationary tiles' stages are released late, so the first step's tiles are loaded before them.
          StationaryQkTile::prefetch(params_.stationary_qk, stationary.qk.batch, stationary_row,
                                     stationary.qk.head(stationary_head));
          if constexpr (kNeedsDs)
            StationaryVdoTile::prefetch(params_.stationary_vdo, stationary.vdo.batch, stationary_row,
                                        stationary.vdo.head(stationary_head));
          load_step();
          if constexpr (kNeedsDs)
            stationary_vdo.load(params_.stationary_vdo, stationary.vdo.batch, stationary_row,
                                stationary.vdo.head(stationary_head));
          stationary_qk.fill([&](StationaryQkTile& tile, ptx::Mbarrier& full) {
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
    auto& lse_delta = shared_.lse_delta[streamed_qk.stage()];
    streamed_qk.fill([&](StreamedQkTile& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(sizeof(tile) + kKvStationary * sizeof(lse_delta));
      tile.load(params_.streamed_qk, rows.qk.batch, row + rows.qk.shift, rows.qk.head(head), full);
      if constexpr (kKvStationary) {
        ptx::tma_load_bytes(&lse_delta, lse_delta.source(job_.scratch, batch, head, row), sizeof(lse_delta),
                            full);
      }
    });
    streamed_vdo.load(params_.streamed_vdo, rows.vdo.batch, row + rows.vdo.shift, rows.vdo.head(head));
  }

  // A writer follows its consumer's steps, and the last helper serves both.
  FMHA_DEVICE void write_dq(int helper) {
    if constexpr (kAccumulatesDq) {
      static_assert(!kPass.in_order || !kFeatures.has_block_mask(), "a block's tiles must be consecutive");
      if (helper == kConsumers) return shared_.releaser.run();
      DqWriter<kConfig> writer(shared_.dq_accum(), shared_.dq_accum_barriers, shared_.releaser, helper);
      for (WorkTile work = scheduler.receive(); work.exists(); work = scheduler.receive()) {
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

  FMHA_DEVICE void transpose(int helper) {
    if constexpr (kTransposesQk) {
      for (WorkTile work = scheduler.receive(); work.exists(); work = scheduler.receive()) {
#pragma unroll 1
        for (int steps = job_.mainloop_start(kPass, work, blocks_of(work).positions).steps_left; steps > 0;
             --steps) {
          transpose_next<kHelpers>(streamed_qk, transposed_qk, helper);
          if constexpr (kTransposesVdo) transpose_next<kHelpers>(streamed_vdo, transposed_vdo, helper);
        }
      }
    }
  }

  const Sm90BackwardParams& params_;
  const BackwardJob& job_;
  Storage& shared_;
};

}  // namespace fmha
