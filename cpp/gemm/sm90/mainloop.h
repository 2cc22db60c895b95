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

}  // namespace fmha
