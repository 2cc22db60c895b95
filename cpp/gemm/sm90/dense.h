// The dense product of 16-bit values on Hopper; docs/guide/gemm.md explains it.
#pragma once

#include "gemm/epilogue/dense.h"
#include "gemm/params/dense_stage.h"
#include "gemm/sm90/mainloop.h"
#include "tile/warp_specialization.h"

namespace fmha {

// Blocks are persistent, so the next tile's first slots arrive while this one's results are stored.
template <DenseConfig kConfig>
class DenseSm90 {
  static constexpr DenseOperand kA = kConfig.a, kB = kConfig.b;
  static constexpr int kDepth = kA.depth, kChunk = kDepth / 2, kStages = kConfig.stages;
  static constexpr int kRows = fragment::kWarpgroupRows, kConsumers = kConfig.kConsumers;
  static_assert(kA.lines == kConsumers * kRows);

  using Slot = DenseSlot<kConfig>;
  using SlotRing = Pipeline<Slot, kStages>;

  // kLines lines from `line` on, by a chunk of depth.
  template <DenseOperand kOperand, int kLines>
  static FMHA_DEVICE auto chunk_of(const char* bytes, int line, int chunk) {
    if constexpr (kOperand.depth_down) {
      const auto lines = SharedView<kConfig.dtype, kDepth, kLines, kDepth>::at(bytes).from_column(line);
      return lines.template rows<kChunk>(chunk * kChunk).transposed();
    } else {
      const auto depths =
          SharedView<kConfig.dtype, kOperand.lines, kChunk, kOperand.lines>::at(bytes).from_column(chunk *
                                                                                                   kChunk);
      return depths.template rows<kLines>(line);
    }
  }

  template <class Use>
  static FMHA_DEVICE void for_each_tile(const DenseJob& job, Use use) {
#pragma unroll 1
    for (int index = ptx::block_index(); index < job.schedule.size(); index += ptx::block_count())
      use(job.schedule.at(index), Depths{0, kDepth, job.depth});
  }

 public:
  using Params = DenseParams<MappedMatrix>;

  static FMHA_DEVICE void run(const Params& params) {
    char* shared = ptx::dynamic_shared();
    auto& barriers = *reinterpret_cast<PipelineBarriers<kStages>*>(shared + kStages * sizeof(Slot));
    static_assert(sizeof(barriers) <= sm90::kControlBytes);
    const SlotRing pipeline(*reinterpret_cast<Slot(*)[kStages]>(shared), barriers);
    run_warp_specialized<kConsumers>([&] { barriers.init(kConsumers * kWarpgroupWarps); },
                                     [&] { produce(params, pipeline); },
                                     [&](int warp) { consume(params.job, pipeline, warp); });
  }

 private:
  static FMHA_DEVICE void produce(const Params& params, SlotRing pipeline) {
    for_each_tile(params.job, [&](WorkTile work, Depths depths) {
      const auto batches = Slot::batches_of(params, work);
      fill_slots(pipeline, depths, sizeof(Slot), [&](Slot& slot, int depth, ptx::Mbarrier& full) {
        slot.fill(params, work, batches, depth,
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

  static FMHA_DEVICE void consume(const DenseJob& job, SlotRing pipeline, int warp) {
    using Left = decltype(chunk_of<kA, kRows>(nullptr, 0, 0));
    const int own_row = floor_div(warp, kWarpgroupWarps) * kRows;
    for_each_tile(job, [&](WorkTile work, Depths depths) {
      Accumulator<kB.lines> sums = {};
      add_slots<Left>(sums, pipeline, depths, [own_row](const Slot& slot, int) {
        return [own_row, &slot](int chunk, Left& left) {
          left = chunk_of<kA, kRows>(slot.bytes, own_row, chunk);
          return chunk_of<kB, kB.lines>(slot.bytes + Slot::kOffsetOfB, 0, chunk).transposed();
        };
      }).release();
      DenseResults<kConfig>::store(job, work.batch, work.head * kA.lines + warp * fragment::kWarpRows,
                                   work.tile * kB.lines, sums);
    });
  }
};

}  // namespace fmha
