// The warp-specialized main loop along K: a producer warp issues TMA loads, and consumers issue wgmma.
#pragma once

#include "gemm/params/quantized.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// `fill(stage, k, barrier)` starts copies of `bytes` in all.
template <class Pipeline, class Fill>
FMHA_DEVICE void producer_mainloop(Pipeline& pipeline, KRange k_range, int bytes, Fill fill) {
#pragma unroll 1
  for (int k = k_range.first; k < k_range.end; k += k_range.step) {
    pipeline.fill([&](auto& stage, ptx::Mbarrier& full) {
      full.arrive_expect_tx(bytes);
      fill(stage, k, full);
    });
  }
}

// A stage has two chunks of K, and one's A operand is prepared during the other's MMA. `open(stage, k)`
// returns a function `(chunk, A&)` that sets the A operand and returns the B operand. `turns` may be a
// PingPong.
//
// The last stage is not released: the returned pipeline can do that. A release needs no proxy fence, since
// every load from the stage has by then given its value to an MMA that has ended.
template <class A, class Acc, class Pipeline, class Open, class... Turns>
FMHA_DEVICE Pipeline consumer_mainloop(Acc& acc, Pipeline& pipeline, KRange k_range, Open open,
                                       Turns... turns) {
  Pipeline trailing = pipeline;  // A stage's last MMA ends during the next stage's first.
  A a[2] = {};
  fence_operand(acc);
#pragma unroll 1
  for (int k = k_range.first; k < k_range.end; k += k_range.step) {
    const auto operands = open(pipeline.wait(), k);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const auto b = operands(chunk, a[chunk]);
      fence_operand(a[chunk]);
      ((compute_now(a[chunk]), turns.wait()), ...);
      start_mma(acc, a[chunk], b, true);
      (turns.signal_next(), ...);
      wait_for_mma<1>(a[1 - chunk]);
      if (chunk == 0 && k != k_range.first) trailing.release();
    }
    pipeline.advance();
  }
  wait_for_mma<0>(acc);
  return trailing;
}

// An A operand whose products are yet to be multiplied by a scale for each of the lane's two rows.
template <class A>
struct Scaled : A {
  Vector<float, 2> scales;
};

// The same for FP8, whose MMAs keep only about 14 bits of their sums. So the sums of each kGroup stages start
// from zero, and are then promoted: added to `acc` in float32, times their scales if A is Scaled. Registers
// allow that for 128 columns at a time, and the other consumer's MMAs run meanwhile. A stage is one chunk, B
// is K-major, and every stage is released.
template <class A, int kGroup, int kN, class Pipeline, class Open>
FMHA_DEVICE void promoting_mainloop(Accumulator<kN>& acc, Pipeline& pipeline, KRange k_range, Open open) {
  constexpr bool kScaled = requires(A a) { a.scales; };
  static_assert(kGroup <= (kScaled ? 1 : 2));
  constexpr int kParts = ceil_div(kN, 128), kPartN = kN / kParts;
  Pipeline trailing = pipeline;  // Not used with scales, where a second count costs instructions.
  Accumulator<kPartN> partial = {};
  Vector<float, 2> scales = {};  // Of `partial`.
  const auto promote = [&](int part) {
    float* sums = acc.x + part * partial.kSize;
#pragma unroll
    for (int i = 0; i < partial.kSize; ++i)
      sums[i] =
          kScaled ? fmaf(partial.x[i], scales.x[fragment::half_of(i)], sums[i]) : sums[i] + partial.x[i];
  };
  const auto add_stages = [&]<int kCount>(int k) {
    A a[kCount];
    decltype(open(pipeline.current(), k)(0, a[0])) b[kCount];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (part == 0) b[i] = open(pipeline.wait(), k + i * k_range.step)(0, a[i]);
        if (part == 0 && !kScaled) pipeline.advance();
        // With scales, the last part's promotion comes a stage late, while A loads.
        if constexpr (kScaled) promote((part + kParts - 1) % kParts), scales = a[i].scales;
        if (i == 0) fence_operand(acc), fence_operand(partial);
        fence_operand(a[i]);
        start_mma(partial, a[i], b[i].transposed().template rows<kPartN>(part * kPartN).transposed(), i > 0);
      }
      if (part == kParts - 1 && kCount == 2) wait_for_mma<1>(a[0]), trailing.release();
      wait_for_mma<0>(partial, a[kCount - 1]);
      if (part == kParts - 1) (kScaled ? pipeline : trailing).release();
      if constexpr (!kScaled) promote(part);
    }
  };
  int k = k_range.first;
#pragma unroll 1
  for (; k + (kGroup - 1) * k_range.step < k_range.end; k += kGroup * k_range.step)
    add_stages.template operator()<kGroup>(k);
  if (kGroup == 2 && k < k_range.end) add_stages.template operator()<1>(k);
  if constexpr (kScaled) promote(kParts - 1);
}

}  // namespace fmha
