// A block's sums in shared memory, where those of its groups meet, and turn from columns into rows of y.
#pragma once

#include "gemm/codecs/decode.h"
#include "gemm/epilogue/quantized.h"

namespace fmha {

template <GemmTiling kTiling>
struct BlockSums {
  static constexpr int kRuns = kTiling.results / kResultRun;
  float x[kTiling.groups][kTiling.tokens][kTiling.sum_stride()];

  // The results that a thread finishes, counting from the block's first.
  static FMHA_DEVICE int first_of_run(int thread) { return (thread & (kRuns - 1)) * kResultRun; }

  FMHA_DEVICE void write(int group, int first_result, const Accumulator<kTiling.tokens>& from) {
#pragma unroll
    for (int slot = 0; slot < kTiling.tokens / 4; ++slot) {
      float* to = &x[group][fragment::column(ptx::lane(), slot)][first_result + own_result(0)];
      *reinterpret_cast<Vector<float, 2>*>(to) = {from.at(0, slot), from.at(1, slot)};
    }
  }

  FMHA_DEVICE const SumRun& run(int group, int token, int thread) const {
    return *reinterpret_cast<const SumRun*>(&x[group][token][first_of_run(thread)]);
  }

  // Shares the tile's tokens among `threads` threads, and calls `finish(token)` for this one's.
  template <class Finish>
  static FMHA_DEVICE void for_own_tokens(const GemmJob& job, const GemmTile& tile, int thread, int threads,
                                         Finish finish) {
    const int tokens = least(kTiling.tokens, job.tokens - tile.first_token);
#pragma unroll(kTiling.tokens > 64 ? 2 : 1)
    for (int token = floor_div(thread, kRuns); token < tokens; token += threads / kRuns) finish(token);
  }
};

}  // namespace fmha
