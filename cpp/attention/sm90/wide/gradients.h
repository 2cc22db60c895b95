// Multiplies the P and dS that scores.h stored for a chunk of keys: dQ += dS K, or dK = dS^T Q and dV = P^T
// dO. See docs/internals/wide-heads.md.
#pragma once

#include "attention/sm90/backward_config.h"
#include "attention/softmax/row_sums.h"
#include "tile/pipeline.h"
#include "tile/warp_specialization.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// A thread block takes one tile of rows and one slice of columns of one gradient.
template <Sm90GradientsConfig kConfig>
class GradientsSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Pass kPass = kConfig.pass;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr bool kByKeys = kPass.kv_stationary();
  static constexpr int kRows = kConfig.kRows, kStepRows = kConfig.kStepRows, kSliceDim = kConfig.slice_dim;
  using Gradient = Accumulator<kSliceDim>;

  struct Stage {
    SharedTile<kType, kByKeys ? kStepRows : kRows, kByKeys ? kRows : kStepRows>
        scores;  // Its rows are queries.
    SharedTile<kType, kStepRows, kSliceDim> streamed;
  };

  struct Storage {
    Stage stages[kConfig.kStages];
    PipelineBarriers<kConfig.kStages> barriers;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90BackwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    Storage& shared = *reinterpret_cast<Storage*>(ptx::dynamic_shared());
    GradientsSm90 self(params, shared);
    if (!self.has_work()) return;
    run_warp_specialized<kConfig.kConsumers>(
        [&] { shared.barriers.init(kConfig.kConsumers * kWarpgroupWarps); }, [&] { self.produce(); },
        [&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE GradientsSm90(const Params& params, Storage& shared)
      : params_(params), job_(params.job), pipeline_(shared.stages, shared.barriers) {
    const int slice = u32(ptx::block_index()) % kConfig.slices();
    work_ = job_.schedule.at(floor_div(ptx::block_index(), kConfig.slices()));
    if constexpr (kByKeys) work_.tile += params.chunk.begin;
    is_dv_ = kByKeys && slice >= kConfig.qk_slices();
    first_column_ = (slice - is_dv_ * kConfig.qk_slices()) * kSliceDim;
  }

  // The blocks of keys that scores.h visits for a tile of queries.
  FMHA_DEVICE auto blocks_of(int query_tile, int head) const {
    const Band band = job_.band_of<kFeatures, kPass>(work_);
    return job_.extras.blocks_of<kFeatures>(kByKeys ? band.transposed() : band, work_.batch, head, query_tile,
                                            kRows, kRows);
  }

  // Queries that see no key at all get their zeros with the first chunk.
  FMHA_DEVICE bool has_work() const {
    if constexpr (kByKeys) return work_.tile < params_.chunk.end;
    const auto blocks = blocks_of(work_.tile, work_.head);
    return blocks.positions.empty() ? params_.chunk.begin == 0 : !blocks.within(params_.chunk).empty();
  }

  // Calls `step(first row, query head)` for each kStepRows rows of the streamed side.
  template <class Step>
  FMHA_DEVICE void for_each_step(Step step) const {
    const auto steps_of = [&](int block, int head) {
#pragma unroll 1
      for (int row = 0; row < kRows; row += kStepRows) step(block * kRows + row, head);
    };
    if constexpr (kByKeys) {
      const Span tiles = job_.band_of<kFeatures, kPass>(work_).blocks_seen_by(work_.tile, kRows, kRows);
      const Mainloop mainloop = job_.mainloop_of(kPass, tiles);
      for (MainloopState state = job_.mainloop_start(kPass, work_, tiles); state.steps_left > 0;
           mainloop.advance(state)) {
        const int head = job_.query_head(kPass, work_, state.gqa_head);
        if (!blocks_of(state.position, head).within({work_.tile, work_.tile + 1}).empty())
          steps_of(state.position, head);
      }
    } else {
      const auto blocks = blocks_of(work_.tile, work_.head);
      const Span positions = blocks.within(params_.chunk);
      for (int position = positions.begin; position < positions.end; ++position)
        steps_of(blocks.at(position).index, work_.head);
    }
  }

  FMHA_DEVICE void produce() {
    const SideMapRows<kFeatures> side(job_.streamed_batches, params_.streamed_extents, work_.batch,
                                      job_.band_of<kFeatures, kPass>(work_).columns);
    const MapRows rows = is_dv_ ? side.vdo : side.qk;
    for_each_step([&](int row, int head) {
      const int query = kByKeys ? row : work_.tile * kRows, key = kByKeys ? work_.tile * kRows : row;
      pipeline_.fill([&](Stage& stage, ptx::Mbarrier& full) {
        full.arrive_expect_tx(sizeof(stage));
        stage.scores.load(params_.scores, job_.extras.head_index(work_.batch, head), query,
                          is_dv_ ? kStoredP : kStoredDs, full, key - params_.chunk.begin * kRows);
        stage.streamed.load(is_dv_ ? params_.streamed_vdo : params_.streamed_qk, rows.batch, row + rows.shift,
                            rows.head(kByKeys ? head : job_.first_streamed_head(kPass, work_)), full,
                            first_column_);
      });
    });
  }

  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps),
              first_row = work_.tile * kRows + warp * fragment::kWarpRows;
    const float scale = job_.extras.scale_of<kFeatures>(work_.batch, job_.scale);
    Gradient acc{};
    DsRowSums<kType, ScoreFragment<kFeatures, kStepRows>> dS_row_sums;
    for_each_step([&](int, int) {
      const Stage& stage = pipeline_.wait();
      if constexpr (kByKeys) {
        start_mma(acc, stage.scores.view().slab(consumer).transposed(), stage.streamed.view(), true);
      } else {
        FragmentA<kType, kStepRows> dS;
        stage.scores.read(dS, warp * fragment::kWarpRows);
        fence_operand(dS), ptx::fence_async_proxy_as_warp();
        start_mma(acc, dS, stage.streamed.view(), true);
        if constexpr (kFeatures.centers_keys) dS_row_sums.add_rounded(dS);
      }
      wait_for_mma<0>(acc);  // Meanwhile the other consumer's GEMM starts.
      pipeline_.release();
    });

    if constexpr (kFeatures.centers_keys)
      dS_row_sums.remove_center(
          KeyCenter<kType, kConfig.head_dim>(job_, work_.batch, job_.first_streamed_head(kPass, work_)), acc,
          first_column_);
    if (!kByKeys && !sum_over_chunks(acc, first_row)) return;
    if (is_dv_) {
      store_gradient<kType, kPass, kConfig.value_dim>(job_.value_gradient, job_, work_, first_row,
                                                      first_column_, acc,
                                                      value_gradient_scale<kFeatures>(job_));
    } else {
      store_gradient<kType, kPass, kConfig.head_dim>(job_.qk_gradient, job_, work_, first_row, first_column_,
                                                     acc, scale);
    }
  }

  // Adds the earlier chunks' dQ, and returns whether this chunk is the tile's last. If not, it keeps the sum
  // in scratch memory, in register order.
  FMHA_DEVICE bool sum_over_chunks(Gradient& acc, int first_row) const {
    const auto blocks = blocks_of(work_.tile, work_.head);
    const Span own = blocks.within(params_.chunk);
    constexpr int kDims = kConfig.qk_slices() * kSliceDim;
    float* first = job_.scratch.dq_accum_of(work_.batch, work_.head, kDims) + i64(first_row) * kDims +
                   first_column_ * fragment::kWarpRows;
    auto* runs = reinterpret_cast<Vector<float, 4>*>(first) + ptx::lane();
    if (own.begin > blocks.positions.begin) {
#pragma unroll
      for (int i = 0; i < Gradient::kSize; i += 4) {
        const Vector<float, 4> earlier = runs[i / 4 * kWarpSize];
#pragma unroll
        for (int j = 0; j < 4; ++j) acc.x[i + j] += earlier.x[j];
      }
    }
    if (own.end >= blocks.positions.end) return true;
#pragma unroll
    for (int i = 0; i < Gradient::kSize; i += 4)
      runs[i / 4 * kWarpSize] = {acc.x[i], acc.x[i + 1], acc.x[i + 2], acc.x[i + 3]};
    return false;
  }

  const Params& params_;
  const BackwardJob& job_;
  Pipeline<Stage, kConfig.kStages> pipeline_;
  WorkTile work_;
  bool is_dv_;
  int first_column_;
};

}  // namespace fmha
