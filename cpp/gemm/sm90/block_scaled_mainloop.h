// The consumers' main loop for FP8 weights.
#pragma once

#include "gemm/codecs/formats.h"
#include "gemm/sm90/mainloop.h"

namespace fmha {

// FP8 MMAs keep only about 14 bits of their sums. So each stage's sums start from zero, and are then
// promoted: times their scales, they are added to `acc` in float32. Registers allow that for 128 columns at a
// time, and the other consumer's MMAs run meanwhile.
//
// `open(stage, k, A&, FloatPair& scales)` sets those two, and returns the B operand.
template <class A, int kN, class Pipeline, class Open>
FMHA_DEVICE void block_scaled_mainloop(Accumulator<kN>& acc, Pipeline& pipeline, KRange k_range, Open open) {
  constexpr int kParts = ceil_div(kN, 128), kPartN = kN / kParts;
  Accumulator<kPartN> partial = {};
  FloatPair pending = {};  // The scales of `partial`.
  const auto promote = [&](int part) {
    float* sums = acc.x + part * partial.kSize;
#pragma unroll
    for (int i = 0; i < partial.kSize; ++i)
      sums[i] = fmaf(partial.x[i], pending.x[fragment::half_of(i)], sums[i]);
  };
#pragma unroll 1
  for (int k = k_range.first; k < k_range.end; k += k_range.step) {
    A a;
    FloatPair scales;
    const auto b = open(pipeline.wait(), k, a, scales);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      promote((part + kParts - 1) % kParts);  // The last part's comes a stage late, while A loads.
      pending = scales;
      fence_operand(acc), fence_operand(partial), fence_operand(a);
      start_mma(partial, a, b.template rows<kPartN>(part * kPartN).transposed());
      wait_for_mma<0>(partial, a);
    }
    pipeline.release();
  }
  promote(kParts - 1);
}

}  // namespace fmha
