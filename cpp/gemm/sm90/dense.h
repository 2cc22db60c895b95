// The dense GEMM of 16-bit values on Hopper; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/dense.h"
#include "gemm/params/dense_stage.h"
#include "gemm/sm90/mainloop.h"
#include "tile/warp_specialization.h"

namespace fmha {

// A persistent kernel, so the next tile's first stages load during this one's epilogue.
template <DenseConfig kConfig>
class DenseGemmSm90 {
  static constexpr DenseOperand kA = kConfig.a, kB = kConfig.b;
  static constexpr int kK = kA.k, kChunkK = kK / 2, kStages = kConfig.stages;
  static constexpr int kRows = fragment::kWarpgroupRows, kConsumers = kConfig.kConsumers;
  static_assert(kA.mn == kConsumers * kRows);

  using Stage = DenseStage<kConfig>;
  using StagePipeline = Pipeline<Stage, kStages>;

  // A kMn x kChunkK view, whichever way the tile is stored.
  template <DenseOperand kOperand, int kMn>
  static FMHA_DEVICE auto chunk_of(const char* bytes, int first_mn, int chunk) {
    if constexpr (kOperand.mn_major) {
      const auto tile = SharedView<kConfig.dtype, kK, kMn, kK>::at(bytes).from_column(first_mn);
      return tile.template rows<kChunkK>(chunk * kChunkK).transposed();
    } else {
      const auto tile = SharedView<kConfig.dtype, kOperand.mn, kChunkK, kOperand.mn>::at(bytes);
      return tile.from_column(chunk * kChunkK).template rows<kMn>(first_mn);
    }
  }

  template <class Use>
  static FMHA_DEVICE void for_each_tile(const DenseJob& job, Use use) {
#pragma unroll 1
    for (int index = ptx::block_index(); index < job.schedule.size(); index += ptx::block_count())
      use(job.schedule.at(index), KRange{0, kK, job.k});
  }

 public:
  using Params = DenseParams<MappedMatrix>;

  static FMHA_DEVICE void run(const Params& params) {
    char* shared = ptx::dynamic_shared();
    auto& barriers = *reinterpret_cast<PipelineBarriers<kStages>*>(shared + kStages * sizeof(Stage));
    static_assert(sizeof(barriers) <= sm90::kControlBytes);
    const StagePipeline pipeline(*reinterpret_cast<Stage(*)[kStages]>(shared), barriers);
    run_warp_specialized<kConsumers>([&] { barriers.init(kConsumers * kWarpgroupWarps); },
                                     [&] { produce(params, pipeline); },
                                     [&](int warp) { consume(params.job, pipeline, warp); });
  }

 private:
  static FMHA_DEVICE void produce(const Params& params, StagePipeline pipeline) {
    for_each_tile(params.job, [&](WorkTile work, KRange k_range) {
      const auto batches = Stage::batches_of(params, work);
      producer_mainloop(pipeline, k_range, sizeof(Stage), [&](Stage& stage, int k, ptx::Mbarrier& full) {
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

  static FMHA_DEVICE void consume(const DenseJob& job, StagePipeline pipeline, int warp) {
    using A = decltype(chunk_of<kA, kRows>(nullptr, 0, 0));
    const int own_row = floor_div(warp, kWarpgroupWarps) * kRows;
    for_each_tile(job, [&](WorkTile work, KRange k_range) {
      Accumulator<kB.mn> acc = {};
      consumer_mainloop<A>(acc, pipeline, k_range, [own_row](const Stage& stage, int) {
        return [own_row, &stage](int chunk, A& a) {
          a = chunk_of<kA, kRows>(stage.bytes, own_row, chunk);
          return chunk_of<kB, kB.mn>(stage.bytes + Stage::kOffsetOfB, 0, chunk).transposed();
        };
      }).release();
      DenseEpilogue<kConfig>::store(job, work.batch, work.head * kA.mn + warp * fragment::kWarpRows,
                                    work.tile * kB.mn, acc);
    });
  }
};

}  // namespace fmha
