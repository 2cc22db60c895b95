// The dense GEMM for any GPU and dtype; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/dense.h"
#include "gemm/params/dense_stage.h"
#include "gemm/warp/mainloop.h"
#include "tile/atoms/float8.h"
#include "tile/warp_mma.h"

namespace fmha {

template <DenseConfig kConfig>
class DenseGemmWarp {
  static constexpr DType kType = kConfig.a.dtype;
  static constexpr DenseOperand kA = kConfig.a, kB = kConfig.b;
  static constexpr int kK = kA.k, kWarpM = kA.mn / kConfig.kWarpsM, kWarpN = kB.mn / kConfig.kWarpsN,
                       kTiles = kWarpM / fragment::kWarpRows;
  using Mma = MmaAtom<kConfig.atom, kType>;
  static constexpr bool kInterleaves = requires { Mma::kInterleaves; };
  // Otherwise the fragments, or the addresses of narrow copies, leave no registers for double buffering.
  static constexpr bool kReadsAhead = (kConfig.atom == Atom::kAmpere || kConfig.atom == Atom::kTf32) &&
                                      kType != DType::kFloat64 && !kA.is_float8() &&
                                      least(kA.copy_bytes, kB.copy_bytes) == 16;

  using Stage = DenseStage<kConfig>;
  using Epilogue = DenseEpilogue<kConfig, kInterleaves && kA.mn_major, kInterleaves && kB.mn_major>;

  // An MN x K view, whichever way the tile is stored.
  template <DenseOperand kOperand>
  static FMHA_DEVICE auto operand_at(char* bytes, int first_mn) {
    const StagedTile<kOperand.dtype, kOperand.mn_major ? kK : kOperand.mn, kOperand.mn_major> tile{bytes};
    return operand_from(tile, first_mn, 0).rebased();
  }

 public:
  using Params = DenseParams<GlobalMatrix>;

  static FMHA_DEVICE void run(const Params& params) {
    const DenseJob& job = params.job;
    const WorkTile work = job.schedule.at(ptx::block_index());
    const int thread = ptx::thread_index();
    const u32 warp = ptx::warp_index();
    const int row = warp % kConfig.kWarpsM * kWarpM,
              column = warp / kConfig.kWarpsM % kConfig.kWarpsN * kWarpN;

    const auto batches = Stage::batches_of(params, work);
    const auto fill = [&](char* stage, int k) {
      reinterpret_cast<Stage*>(stage)->fill(
          params, work, batches, k, [&]<Box kBox, int kCopyBytes, int kBoxes>(auto&&... from) {
            copy_box_async<kBox, DenseConfig::kThreads, kCopyBytes, kBoxes>(from..., thread);
          });
    };
    WarpMainloop<sizeof(Stage), kConfig.stages, decltype(fill)> mainloop(ptx::dynamic_shared(),
                                                                         {0, kK, job.k}, 0, fill);
    Accumulator<kWarpN, AccumOf<kType>> acc[kTiles] = {};
    const auto a = [&](char* stage) { return operand_at<kA>(stage, row); };
    const auto b = [&](char* stage) {
      return operand_at<kB>(stage + Stage::kOffsetOfB, column).transposed();
    };
    if constexpr (kReadsAhead) {
      using Operands = MmaFragments<Mma, kTiles, kWarpN, decltype(a(nullptr)), decltype(b(nullptr))>;
      mainloop.template for_each_k_block<kK / Mma::kK>(
          [&](char* stage, int k_block) { return Operands(a(stage), b(stage), k_block * Mma::kK); },
          [&](const Operands& operands) { operands.mma_into(acc); });
    } else {
      mainloop.for_each_stage([&](char* stage, int) { warp_mma<kConfig.atom, kK>(acc, a(stage), b(stage)); });
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Epilogue::store(job, work.batch, work.head * kA.mn + row + tile * fragment::kWarpRows,
                      work.tile * kB.mn + column, acc[tile]);
    }
  }
};

}  // namespace fmha
