// The dense GEMM on Hopper; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/dense_staging.h"
#include "gemm/params/dense_stage.h"
#include "gemm/sm90/mainloop.h"
#include "gemm/sm90/mn_major.h"
#include "tile/warp_mma.h"
#include "tile/warp_specialization.h"

namespace fmha {

// A persistent kernel, so the next tile's first stages load during this one's epilogue.
template <DenseConfig kConfig>
class DenseGemmSm90 {
  using Stage = DenseStage<kConfig>;

  // wgmma's A and B are a and b, or b and a to compute the result's transpose.
  static constexpr bool kSwaps = kConfig.swaps_operands();
  static constexpr DenseOperand kA = kSwaps ? kConfig.b : kConfig.a, kB = kSwaps ? kConfig.a : kConfig.b;
  static constexpr int kOffsetOfA = kSwaps ? Stage::kOffsetOfB : 0,
                       kOffsetOfB = Stage::kOffsetOfB - kOffsetOfA;
  static constexpr bool kGathersA = !kA.suits_wgmma(), kTransposesB = !kB.suits_wgmma();
  static constexpr bool kPromotes = kA.is_float8();
  static constexpr int kPromotionStages = kTransposesB ? 1 : 2;  // The helpers take registers.

  static constexpr int kK = kA.k, kChunkK = kPromotes ? kK : kK / 2, kStages = kConfig.stages;
  static constexpr int kRows = fragment::kWarpgroupRows, kConsumers = kConfig.kConsumers;
  static constexpr int kHelpers = kWarpgroupWarps - 1;  // The producer's other warps, which transpose B.
  static constexpr int kProducerRegisters = kTransposesB ? 56 : sm90::producer_registers(kConsumers);
  static_assert(kA.mn == kConsumers * kRows);

  using StagePipeline = Pipeline<Stage, kStages>;
  using Epilogue = DenseEpilogue<kConfig, kGathersA, kTransposesB>;
  // Only the widest tiles of 32-bit results gain by held chunks, and only the plainest main loop has the
  // registers.
  static constexpr bool kHolds = kConfig.stages_result && !kGathersA && !kPromotes && kB.mn == 256 &&
                                 bytes_of(kConfig.epilogue.result_dtype) == 4;
  using Staging = DenseStaging<kConfig, Epilogue, kHolds ? 2 : 0>;

  // A stage is transposed in place, so only `loaded` tells when it is empty.
  struct Control {
    PipelineBarriers<kStages> loaded, transposed;
  };
  static_assert(sizeof(Control) <= sm90::kControlBytes);

 public:
  using Params = Sm90DenseParams;

  static FMHA_DEVICE void run(const Params& params) {
    constexpr int kControlOffset = kStages * sizeof(Stage) + kConfig.staging_bytes();
    char* shared = ptx::dynamic_shared();
    auto& stages = *reinterpret_cast<Stage(*)[kStages]>(shared);
    auto& control = *reinterpret_cast<Control*>(shared + kControlOffset);
    const StagePipeline loaded(stages, control.loaded), transposed(stages, control.transposed);
    run_warp_specialized<kConsumers, kProducerRegisters>(
        [&] {
          control.loaded.init(kConsumers * kWarpgroupWarps);
          if constexpr (kTransposesB) control.transposed.init(1, kHelpers);
        },
        [&] { produce(params, loaded); }, [&](int warp) { consume(params, loaded, transposed, warp); },
        [&](int helper) {
          if constexpr (kTransposesB) transpose_b(params.job, loaded, transposed, helper);
        });
  }

 private:
  template <class Use>
  static FMHA_DEVICE void for_each_tile(const DenseJob& job, Use use) {
#pragma unroll 1
    for (int index = ptx::block_index(); index < job.schedule.size(); index += ptx::block_count())
      use(job.schedule.at(index), KRange{0, kK, job.k});
  }

  static FMHA_DEVICE void produce(const Params& params, StagePipeline pipeline) {
    for_each_tile(params.job, [&](WorkTile work, KRange k_range) {
      const auto batches = Stage::batches_of(params, work);
      producer_mainloop(pipeline, k_range, params.stage_bytes, [&](Stage& stage, int k, ptx::Mbarrier& full) {
        stage.fill(params, work, batches, k,
                   [&]<Box kBox, int, int kBoxes>(char* to, const MappedMatrix& from, int batch, int row,
                                                  int column) {
                     constexpr int kBytes = kBox.bytes(), kColumns = kBox.columns;
#pragma unroll
                     for (int i = 0; i < kBoxes; ++i)
                       ptx::tma_load(to + i * kBytes, from.map, {batch, row, 0, column + i * kColumns}, full);
                   });
      });
    });
  }

  // The helpers take boxes in turn, from one stage on into the next.
  static FMHA_DEVICE void transpose_b(const DenseJob& job, StagePipeline loaded, StagePipeline transposed,
                                      int box) {
    using Transpose = BoxTranspose<kB.dtype>;
    constexpr int kBoxes = kB.boxes();
    const int tiles = ceil_div(job.schedule.size() - ptx::block_index(), ptx::block_count());
#pragma unroll 1
    for (i64 stages = i64(tiles) * ceil_div(job.k, kK); stages > 0; --stages, box -= kBoxes) {
      char* tile = loaded.wait().bytes + kOffsetOfB;
#pragma unroll 1
      for (; box < kBoxes; box += kHelpers) Transpose::run(tile + box * Transpose::kBytes);
      ptx::fence_async_proxy();
      transposed.commit(), loaded.advance();
    }
  }

  // A kMn x kChunkK view of a tile in shared memory.
  template <DenseOperand kOperand, int kMn>
  static FMHA_DEVICE auto chunk_of(const char* bytes, int first_mn, int chunk) {
    if constexpr (kOperand.mn_major && kOperand.suits_wgmma()) {
      const auto tile = SharedView<kOperand.dtype, kK, kMn, kK>::at(bytes).from_column(first_mn);
      return tile.template rows<kChunkK>(chunk * kChunkK).transposed();
    } else {
      const auto tile = SharedView<kOperand.dtype, kOperand.mn, kChunkK, kOperand.mn>::at(bytes);
      return tile.from_column(chunk * kChunkK).template rows<kMn>(first_mn);
    }
  }

  static FMHA_DEVICE auto chunk_of_a(char* bytes, int warp, int chunk) {
    if constexpr (kGathersA) {
      constexpr int kStep = fragment::mma_k(kA.dtype);
      const StagedTile<kA.dtype, kK, true> tile{bytes};
      const auto own = operand_from(tile, warp * fragment::kWarpRows, 0).rebased();
      RegisterOperand<kA.dtype, kChunkK> a;
#pragma unroll
      for (int step = 0; step < kChunkK / kStep; ++step) {
        const Vector<u32, 4> words = load_fragment(operand_from(own, 0, chunk * kChunkK + step * kStep));
#pragma unroll
        for (int i = 0; i < 4; ++i) a.x[4 * step + i] = words.x[i];
      }
      return a;
    } else {
      return chunk_of<kA, kRows>(bytes, floor_div(warp, kWarpgroupWarps) * kRows, chunk);
    }
  }

  static FMHA_DEVICE void consume(const Params& params, StagePipeline loaded, StagePipeline transposed,
                                  int warp) {
    using A = decltype(chunk_of_a(nullptr, 0, 0));
    Staging staging(ptx::dynamic_shared() + kStages * sizeof(Stage) + warp * kConfig.kStagingBytes,
                    params.result);
    const auto open = [&](Stage& stage, int k) {
      // The held chunks leave a few stages apart, or in the last one.
      staging.send_held([&](int i) {
        const int due = 6 + 10 * i + floor_div(warp, kWarpgroupWarps) * 4;
        return k == least(due, floor_div(params.job.k - 1, kK)) * kK;
      });
      if constexpr (kTransposesB) transposed.wait(), transposed.advance();
      return [warp, &stage](int chunk, A& a) {
        a = chunk_of_a(stage.bytes + kOffsetOfA, warp, chunk);
        return chunk_of<kB, kB.mn>(stage.bytes + kOffsetOfB, 0, chunk).transposed();
      };
    };
    for_each_tile(params.job, [&](WorkTile work, KRange k_range) {
      Accumulator<kB.mn, AccumOf<kA.dtype>> acc = {};
      if constexpr (kPromotes) {
        promoting_mainloop<A, kPromotionStages>(acc, loaded, k_range, open);
      } else {
        consumer_mainloop<A>(acc, loaded, k_range, open).release();
      }
      store(params.job, staging, work, warp, acc);
    });
    staging.send_held([](int) { return true; });
    if constexpr (kConfig.stages_result) wait_for_staging();
  }

  static FMHA_DEVICE void store(const DenseJob& job, Staging& staging, WorkTile work, int warp,
                                const auto& acc) {
    const int row = work.head * kConfig.a.mn, column = work.tile * kConfig.b.mn,
              own = warp * fragment::kWarpRows;
    if constexpr (kSwaps) {
      Epilogue::store_transposed(job, work.batch, row, column + own, acc);
    } else if constexpr (kConfig.stages_result) {
      staging.store(job, work.batch, row + own, column, acc);
    } else {
      Epilogue::store(job, work.batch, row + own, column, acc);
    }
  }
};

}  // namespace fmha
