// The warp family's second kernel for split-K: adds the partial sums in global memory, and runs the epilogue.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

// A thread has one AccumVector.
template <QuantizedTiling kTiling>
struct GlobalSplitKReduce {
  using Params = QuantizedJob;

  static FMHA_DEVICE void run(const QuantizedJob& job) {
    const u32 along_n = ceil_div(job.n, 2 * kSplitKReduceThreads), along_m = ceil_div(job.m, 2);
    const u32 block = ptx::block_index();
    const int batch = block / along_n / along_m, m = block / along_n % along_m * 2;
    const int n = (block % along_n * kSplitKReduceThreads + ptx::thread_index()) * 2;
    if (n >= job.n) return;
    const QuantizedEpilogue<kTiling> epilogue(job, {batch, batch, {0, job.m}, 0, job.k}, {m, n});
    const AccumVector total = sum_in_order(
        job.k_splits, [&](int split) { return job.split_k_partials[job.partial_index(split, batch, m, n)]; });
    epilogue.template finish<1>([](int) { return true; }, [&](int) { return total; });
  }
};

}  // namespace fmha
