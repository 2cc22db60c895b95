// The main loops of Hopper's products: one warp fills a ring of slots along the depth, and warpgroups
// multiply.
#pragma once

#include "gemm/params/quantized.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// `fill(slot, depth, barrier)` starts copies of `bytes` in all.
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

// A slot has two chunks, and one's left operand is made while the other is multiplied. `open(slot, depth)`
// gives a function that takes a chunk's number and its `Left` to set, and returns its right operand.
//
// The last slot is not released: the result can do that.
template <class A, class Acc, class Pipeline, class Open>
FMHA_DEVICE Pipeline consumer_mainloop(Acc& acc, Pipeline& pipeline, KRange k_range, Open open) {
  Pipeline trailing = pipeline;  // A slot's last product ends during the next slot's first.
  A a[2] = {};
  fence_operand(acc);
#pragma unroll 1
  for (int k = k_range.first; k < k_range.end; k += k_range.step) {
    const auto operands = open(pipeline.wait(), k);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const auto b = operands(chunk, a[chunk]);
      fence_operand(a[chunk]);
      start_mma(acc, a[chunk], b, true);
      wait_for_mma<1>(a[1 - chunk]);
      if (chunk == 0 && k != k_range.first) trailing.release();
    }
    pipeline.advance();
  }
  wait_for_mma<0>(acc);
  return trailing;
}

}  // namespace fmha
