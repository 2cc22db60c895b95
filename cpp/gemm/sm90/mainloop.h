// The main loops of Hopper's products: one warp fills a ring of slots along the depth, and warpgroups
// multiply.
#pragma once

#include "gemm/params/quantized.h"
#include "tile/pipeline.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// `fill(slot, depth, barrier)` starts copies of `bytes` in all.
template <class Pipeline, class Fill>
FMHA_DEVICE void fill_slots(Pipeline& pipeline, Depths depths, int bytes, Fill fill) {
#pragma unroll 1
  for (int depth = depths.first; depth < depths.end; depth += depths.step) {
    pipeline.fill([&](auto& slot, ptx::Mbarrier& full) {
      full.arrive_expect_tx(bytes);
      fill(slot, depth, full);
    });
  }
}

// A slot has two chunks, and one's left operand is made while the other is multiplied. `open(slot, depth)`
// gives a function that takes a chunk's number and its `Left` to set, and returns its right operand.
//
// The last slot is not released: the result can do that.
template <class Left, class Sums, class Pipeline, class Open>
FMHA_DEVICE Pipeline add_slots(Sums& sums, Pipeline& pipeline, Depths depths, Open open) {
  Pipeline behind = pipeline;  // A slot's last product ends during the next slot's first.
  Left lefts[2] = {};
  fence_operand(sums);
#pragma unroll 1
  for (int depth = depths.first; depth < depths.end; depth += depths.step) {
    const auto operands = open(pipeline.wait(), depth);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const auto right = operands(chunk, lefts[chunk]);
      fence_operand(lefts[chunk]);
      start_mma(sums, lefts[chunk], right, true);
      wait_for_mma<1>(lefts[1 - chunk]);
      if (chunk == 0 && depth != depths.first) behind.release();
    }
    pipeline.advance();
  }
  wait_for_mma<0>(sums);
  return behind;
}

}  // namespace fmha
