// Finishes a product whose depth was split among blocks.
#pragma once

#include "gemm/epilogue/quantized.h"

namespace fmha {

template <GemmTiling kTiling>
struct SumParts {
  using Params = GemmJob;

  static FMHA_DEVICE void run(const GemmJob& job) {
    const GemmTile tile = job.tile(ptx::block_index(), 1, kSumPartsThreads * kResultRun, 1);
    const int first = tile.first_result + ptx::thread_index() * kResultRun;
    if (first >= job.results) return;
    const ResultRun<kTiling> results(job, tile.batch, first);
    const SumRun total = add_runs(job.parts, [&](int part) {
      const i64 index = job.partial_sum_index(part, tile.batch, tile.first_token, first);
      return *reinterpret_cast<const SumRun*>(job.partial_sums + index);
    });
    results.finish([&](auto take) { take(tile.first_token, total); });
  }
};

}  // namespace fmha
