// Computes P and dS with neither side stationary: Q, K, dO and V stream past a slab at a time. For wide heads
// it stores them for gradients.h, or is the shift pass. For a bias that examples share, it sums dS over them.
#pragma once

#include "attention/sm90/backward_config.h"
#include "attention/sm90/bias.h"
#include "attention/softmax/row_sums.h"
#include "tile/epilogue_staging.h"
#include "tile/pipeline.h"
#include "tile/warp_specialization.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// A tile is 128 queries. Its steps are the chunk's blocks of keys or, for a bias, one block of each example.
template <Sm90ScoresConfig kConfig>
class ScoresSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kRows = kConfig.kRows, kWarps = kConfig.kConsumers * kWarpgroupWarps;
  // Turns keep one consumer's exponentials beside the other's S. The stages must hold all of S's slabs, since
  // the consumer that waits releases none.
  static constexpr bool kTakesTurns = kPass.sums_bias && swizzle::slabs(kConfig.head_dim) < kConfig.kStages;
  // All examples see a bias's block, or none does.
  static constexpr bool kStepsAreAlike =
      kPass.sums_bias && !kFeatures.bounds && !kFeatures.traced_window && !kFeatures.has_block_mask();
  using Frag = ScoreFragment<kFeatures, kRows>;
  using Scores = typename Frag::Scores;

  using Biases = BiasPipeline<Frag, kRows>;

  struct Stage {
    SharedTile<kType, kRows, least(greatest(kConfig.head_dim, kConfig.value_dim), swizzle::kSlabColumns)>
        rows, columns;
  };

  struct Storage {
    Stage stages[kConfig.kStages];
    union {
      OutputStaging<kType, kRows> staging[kWarps][2];
      char bias[swizzle::tile_bytes(kRows, kRows)];
    };
    typename Biases::Barriers bias_barriers;
    PipelineBarriers<kConfig.kStages> barriers;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.job.is_idle<kFeatures>()) return;
    ScoresSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    if (kPass.stores_scores && self.blocks_of(self.work_.batch).within(self.chunk_).empty()) return;
    run_warp_specialized<kConfig.kConsumers>(
        [&] { self.shared_.barriers.init(kWarps), self.shared_.bias_barriers.init(kWarps); },
        [&] { self.for_each_tile([&] { self.produce(); }); },
        [&](int warp) {
          const PingPong<kConfig.kConsumers> ping_pong(floor_div(warp, kWarpgroupWarps));
          const bool large_scores = has_large_scores(params.job);
          self.for_each_tile([&] { self.consume(warp, ping_pong, large_scores); });
          wait_for_staging();
        });
  }

 private:
  FMHA_DEVICE ScoresSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        pipeline_(shared.stages, shared.barriers),
        pipeline_bias_(shared.bias, shared.bias_barriers),
        chunk_(params.chunk) {
    if constexpr (!kPass.sums_bias)
      work_ = job_.schedule.at(ptx::block_index()), examples_ = {work_.batch, work_.batch + 1};
  }

  // A bias has a tile for each block of keys too, and a thread block may take several.
  template <class Visit>
  FMHA_DEVICE void for_each_tile(Visit visit) {
    if constexpr (!kPass.sums_bias) {
      visit();
    } else {
      const int blocks = params_.chunk.end, splits = params_.example_splits;
#pragma unroll 1
      for (int index = ptx::block_index(); index < job_.schedule.size() * blocks;
           index += ptx::block_count()) {
        const WorkTile work = job_.schedule.at(floor_div(index, blocks));
        const int group = floor_div(work.batch, splits), block = ptx::uniform(u32(index) % blocks);
        const auto first_of = [&](int split) {
          return ptx::uniform(group * params_.sharing_examples +
                              int(i64(split) * params_.sharing_examples / splits));
        };
        work_ = {ptx::uniform(work.tile), ptx::uniform(work.head)}, chunk_ = {block, block + 1};
        examples_ = {first_of(work.batch - group * splits), first_of(work.batch - group * splits + 1)};
        visit();
      }
    }
  }

  FMHA_DEVICE Band band_of(int batch) const {
    return job_.band_of<kFeatures, kPass>({work_.tile, work_.head, batch});
  }
  FMHA_DEVICE auto blocks_of(int batch) const {
    return job_.blocks_of<kFeatures, kPass>({work_.tile, work_.head, batch}, kRows, kRows);
  }

  template <class Step>
  FMHA_DEVICE void for_each_step(Step step) const {
    if constexpr (kStepsAreAlike) {
      if (blocks_of(examples_.begin).within(chunk_).empty()) return;
#pragma unroll 1
      for (int batch = examples_.begin; batch < examples_.end; ++batch) step(batch, Block{chunk_.begin});
    } else {
#pragma unroll 1
      for (int batch = examples_.begin; batch < examples_.end; ++batch) {
        const auto blocks = blocks_of(batch);
        const Span positions = blocks.within(chunk_);
#pragma unroll 1
        for (int position = positions.begin; position < positions.end; ++position)
          step(batch, blocks.at(position));
      }
    }
  }

  FMHA_DEVICE void produce() {
    pipeline_bias_.load(params_.bias, Biases::matrix(job_.extras, examples_.begin, work_.head), work_.tile,
                        chunk_.begin);
    const int key_head = job_.first_streamed_head(kPass, work_);
    for_each_step([&](int batch, Block block) {
      const Band band = band_of(batch);
      const SideMapRows<kFeatures> queries(job_.stationary_batches, params_.stationary_extents, batch,
                                           band.rows);
      const SideMapRows<kFeatures> keys(job_.streamed_batches, params_.streamed_extents, batch, band.columns);
      const auto load = [&](int dim, const TensorMap& row_map, MapRows rows, const TensorMap& column_map,
                            MapRows columns) {
#pragma unroll 1
        for (int first = 0; first < dim; first += swizzle::kSlabColumns) {
          pipeline_.fill([&](Stage& stage, ptx::Mbarrier& full) {
            full.arrive_expect_tx(sizeof(stage));
            stage.rows.load(row_map, rows.batch, work_.tile * kRows + rows.shift, rows.head(work_.head), full,
                            first);
            stage.columns.load(column_map, columns.batch, block.index * kRows + columns.shift,
                               columns.head(key_head), full, first);
          });
        }
      };
      load(kConfig.head_dim, params_.stationary_qk, queries.qk, params_.streamed_qk, keys.qk);
      load(kConfig.value_dim, params_.stationary_vdo, queries.vdo, params_.streamed_vdo, keys.vdo);
    });
  }

  // It returns while the last slab's GEMM runs.
  template <int kDim>
  FMHA_DEVICE void start_gemm(Scores& acc, int consumer) {
    constexpr int kOwn = fragment::kWarpgroupRows;
#pragma unroll
    for (int slab = 0; slab < swizzle::slabs(kDim); ++slab) {
      const Stage& stage = slab ? pipeline_.wait_for_next() : pipeline_.wait();
      start_mma(acc, stage.rows.view().template rows<kOwn>(consumer * kOwn),
                stage.columns.view().transposed(), slab > 0);
      if (slab) wait_for_mma<1>(), pipeline_.release();
    }
  }
  FMHA_DEVICE void finish_gemm(Scores& acc) { wait_for_mma<0>(acc), pipeline_.release(); }

  // What a warp loads for itself.
  struct OwnLoads {
    RowLseDelta lse_delta;
    KeyBiases<Frag> key_biases;
  };

  FMHA_DEVICE void consume(int warp, PingPong<kConfig.kConsumers> ping_pong, bool large_scores) {
    const int consumer = floor_div(warp, kWarpgroupWarps),
              first_row = work_.tile * kRows + warp * fragment::kWarpRows;
    const auto fragment_of = [&](int batch) { return Frag{job_.extras, batch, work_.head, first_row}; };
    const auto load = [&](int batch, Block block) {
      OwnLoads own{.key_biases{fragment_of(batch), block}};
      own.lse_delta.load(job_.scratch.lse_delta_of(batch, work_.head), first_row);
      return own;
    };
    DsRowSums<kType, Frag> dS_row_sums;
    Scores bias_gradient{};
    // A bias's steps are too short to hide these loads, so each makes the next example's.
    int loaded_batch = examples_.begin;
    OwnLoads loaded = load(loaded_batch, {chunk_.begin});
    for_each_step([&](int batch, Block block) {
      Scores acc_S, acc_dP, raw_S;
      if (!kPass.sums_bias || (!kStepsAreAlike && batch != loaded_batch)) loaded = load(batch, block);
      if constexpr (kTakesTurns) ping_pong.wait();
      start_gemm<kConfig.head_dim>(acc_S, consumer);
      const OwnLoads own = loaded;
      const WarpMask<Frag> mask(band_of(batch), {first_row, first_row + fragment::kWarpRows});
      SoftmaxGradient<kType, Frag> softmax_grad(job_, fragment_of(batch), block,
                                                job_.extras.scale_of<kFeatures>(batch, job_.scale),
                                                own.key_biases);
      const auto bias = pipeline_bias_.read(warp);
      finish_gemm(acc_S);
      if constexpr (kFeatures.scale_gradient) raw_S = acc_S;
      softmax_grad.recompute_log_P(acc_S, own.lse_delta.read(lse_delta::kLse), mask, large_scores, bias);
      if constexpr (kTakesTurns) ping_pong.signal_next();
      start_gemm<kConfig.value_dim>(acc_dP, consumer);
      if constexpr (kPass.sums_bias) loaded = load(loaded_batch = least(batch + 1, examples_.end - 1), block);
      fence_operand(acc_S);
      acc_S.for_each([](float& x, int, int) { x = ptx::exp2(x); });
      fence_operand(acc_S);
      finish_gemm(acc_dP);

      const auto delta = own.lse_delta.read(lse_delta::kDelta);
      if constexpr (kPass.gives_shift_gradient()) {
        dS_row_sums.add(softmax_grad, acc_dP, acc_S, raw_S, delta);
      } else if constexpr (kPass.sums_bias) {
        softmax_grad.pull_back_softmax(acc_dP, acc_S, delta);
        bias_gradient.for_each([&](float& sum, int half, int slot) { sum += acc_dP.at(half, slot); });
      } else {
        softmax_grad.compute_dS(acc_dP, acc_S, delta);
        store(shared_.staging[warp], first_row, block, acc_S, acc_dP);
      }
    });
    if constexpr (kPass.sums_bias) {
      pipeline_bias_.take(warp);  // Even if no step has read it.
      BiasSum<Frag>::add_gradients({job_.extras, examples_.begin, work_.head, first_row}, {chunk_.begin},
                                   bias_gradient);
    }
    if constexpr (kPass.gives_shift_gradient()) dS_row_sums.store(job_, work_, first_row);
  }

  FMHA_DEVICE void store(OutputStaging<kType, kRows> (&staging)[2], int first_row, Block block,
                         const Scores& P, const Scores& dS) const {
    ptx::BoxOrigin at{int(job_.extras.head_index(work_.batch, work_.head)), first_row, 0,
                      (block.index - params_.chunk.begin) * kRows};
    store_through_staging(
        [&] {
          staging[kStoredP].tile.template write<kRows>(
              [&](int i) { return P.template pair<kType>(i, {1, 1}); });
          staging[kStoredDs].tile.template write<kRows>(
              [&](int i) { return dS.template pair<kType>(i, {1, 1}); });
        },
        [&] {
          for (; at.head < 2; ++at.head) staging[at.head].tile.template store<kRows>(params_.scores, at);
        });
  }

  const Params& params_;
  const BackwardJob& job_;
  Storage& shared_;
  Pipeline<Stage, kConfig.kStages> pipeline_;
  Biases pipeline_bias_;
  WorkTile work_;
  Span examples_, chunk_;
};

}  // namespace fmha
