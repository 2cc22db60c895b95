// The dense product for any GPU and dtype; docs/guide/gemm.md explains it.
#pragma once

#include "gemm/epilogue/dense.h"
#include "gemm/params/dense_stage.h"
#include "gemm/warp/mainloop.h"
#include "tile/atoms_int8_float64.h"
#include "tile/warp_mma.h"

namespace fmha {

template <DenseConfig kConfig>
class DenseWarp {
  static constexpr DType kType = kConfig.dtype;
  static constexpr DenseOperand kA = kConfig.a, kB = kConfig.b;
  static constexpr int kDepth = kA.depth, kWarpRows = kA.lines / kConfig.kWarpsDown,
                       kWarpColumns = kB.lines / kConfig.kWarpsAcross,
                       kTiles = kWarpRows / fragment::kWarpRows;
  using Mma = MmaAtom<kConfig.atom, kType>;
  static constexpr bool kInterleaves = requires { Mma::kInterleaves; };
  // Otherwise the operands, or the addresses of narrow copies, leave no registers for it.
  static constexpr bool kReadsAhead = (kConfig.atom == Atom::kAmpere || kConfig.atom == Atom::kTf32) &&
                                      kType != DType::kFloat64 && least(kA.run_bytes, kB.run_bytes) == 16;

  using Slot = DenseSlot<kConfig>;
  using Results = DenseResults<kConfig, kInterleaves && kA.depth_down, kInterleaves && kB.depth_down>;

  // Lines by depth.
  template <DenseOperand kOperand>
  static FMHA_DEVICE auto lines_from(char* bytes, int line) {
    const StagedTile<kType, kOperand.depth_down ? kDepth : kOperand.lines, kOperand.depth_down> tile{bytes};
    return operand_from(tile, line, 0).rebased();
  }

 public:
  using Params = DenseParams<GlobalMatrix>;

  static FMHA_DEVICE void run(const Params& params) {
    const DenseJob& job = params.job;
    const WorkTile work = job.schedule.at(ptx::block_index());
    const int thread = ptx::thread_index();
    const u32 warp = ptx::warp_index();
    const int row = warp % kConfig.kWarpsDown * kWarpRows,
              column = warp / kConfig.kWarpsDown % kConfig.kWarpsAcross * kWarpColumns;

    const auto batches = Slot::batches_of(params, work);
    const auto fill = [&](char* slot, int depth) {
      reinterpret_cast<Slot*>(slot)->fill(
          params, work, batches, depth, [&]<Box kBox, int kRunBytes, int kBoxes>(auto&&... from) {
            copy_box_async<kBox, DenseConfig::kThreads, kRunBytes, kBoxes>(from..., thread);
          });
    };
    DepthWalk<sizeof(Slot), kConfig.stages, decltype(fill)> walk(ptx::dynamic_shared(),
                                                                 {0, kDepth, job.depth}, 0, fill);
    Accumulator<kWarpColumns, AccumOf<kType>> sums[kTiles] = {};
    const auto a = [&](char* slot) { return lines_from<kA>(slot, row); };
    const auto b = [&](char* slot) { return lines_from<kB>(slot + Slot::kOffsetOfB, column).transposed(); };
    if constexpr (kReadsAhead) {
      using Operands = MmaFragments<Mma, kTiles, kWarpColumns, decltype(a(nullptr)), decltype(b(nullptr))>;
      walk.template for_each_piece<kDepth / Mma::kK>(
          [&](char* slot, int piece) { return Operands(a(slot), b(slot), piece * Mma::kK); },
          [&](const Operands& operands) { operands.mma_into(sums); });
    } else {
      walk.for_each([&](char* slot, int) { warp_mma<kConfig.atom, kDepth>(sums, a(slot), b(slot)); });
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Results::store(job, work.batch, work.head * kA.lines + row + tile * fragment::kWarpRows,
                     work.tile * kB.lines + column, sums[tile]);
    }
  }
};

}  // namespace fmha
