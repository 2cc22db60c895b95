// Stages a thread block's accumulators in shared memory, to transpose them into rows of y and to reduce them
// over warps and over a cluster.
#pragma once

#include "gemm/codecs/decode.h"
#include "gemm/epilogue/quantized.h"

namespace fmha {

template <QuantizedTiling kTiling>
struct AccumStaging {
  static constexpr int kThreadsPerRow = kTiling.n / kEpilogueWidth;
  float x[kTiling.groups][kTiling.m][kTiling.accum_stride()];

  // The first column that a thread stores, relative to the tile.
  static FMHA_DEVICE int first_n_of(int thread) { return (thread & (kThreadsPerRow - 1)) * kEpilogueWidth; }

  FMHA_DEVICE void write(int group, int first_n, const Accumulator<kTiling.m>& from) {
#pragma unroll
    for (int slot = 0; slot < kTiling.m / 4; ++slot) {
      float* to = &x[group][fragment::column(ptx::lane(), slot)][first_n + lane_n(0)];
      *reinterpret_cast<Vector<float, 2>*>(to) = {from.at(0, slot), from.at(1, slot)};
    }
  }

  FMHA_DEVICE const AccumVector& read(int group, int m, int thread) const {
    return *reinterpret_cast<const AccumVector*>(&x[group][m][first_n_of(thread)]);
  }

  // Spreads the tile's rows over `threads` threads, and calls `finish(m)` for this thread's.
  template <class Finish>
  static FMHA_DEVICE void for_own_rows(const QuantizedJob& job, const QuantizedTile& tile, int thread,
                                       int threads, Finish finish) {
    const int rows = least(kTiling.m, job.m - tile.first_m);
#pragma unroll(kTiling.m > 64 ? 2 : 1)
    for (int m = floor_div(thread, kThreadsPerRow); m < rows; m += threads / kThreadsPerRow) finish(m);
  }
};

}  // namespace fmha
