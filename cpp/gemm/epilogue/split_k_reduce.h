// The warp family's second kernel for split-K: adds the partial sums in global memory, and runs the epilogue.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

template <QuantizedTiling kTiling>
struct GlobalSplitKReduce {
  using Params = QuantizedJob;

  static FMHA_DEVICE void run(const QuantizedJob& job) {
    const QuantizedTile tile = job.tile(ptx::block_index(), 1, kSplitKReduceThreads * kEpilogueWidth, 1);
    const int first = tile.first_n + ptx::thread_index() * kEpilogueWidth;
    if (first >= job.n) return;
    const QuantizedEpilogue<kTiling> epilogue(job, tile.batch, first);
    const AccumVector total = sum_in_order(job.k_splits, [&](int split) {
      const i64 index = job.partial_index(split, tile.batch, tile.first_m, first);
      return *reinterpret_cast<const AccumVector*>(job.split_k_partials + index);
    });
    epilogue.finish([&](auto take) { take(tile.first_m, total); });
  }
};

}  // namespace fmha
