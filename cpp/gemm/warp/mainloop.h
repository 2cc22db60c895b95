// The warp family's main loop along K: a multistage pipeline that the computing threads fill themselves.
#pragma once

#include "gemm/params/quantized.h"
#include "tile/staged.h"

namespace fmha {

// Slices of a block can run it in lockstep, each with its own K offset, `lead`. `fill(stage, k)` starts
// copies.
template <int kStageBytes, int kStages, class Fill>
class WarpMainloop {
 public:
  FMHA_DEVICE WarpMainloop(char* stages, KRange k_range, int lead, Fill fill)
      : pipeline_(stages), k_range_(k_range), lead_(lead), next_(k_range.first + lead), fill_(fill) {
    pipeline_.start([&](char* stage) { fill_next(stage); });
  }

  template <class Multiply>
  FMHA_DEVICE void for_each_stage(Multiply multiply) {
#pragma unroll 1
    for (int k = k_range_.first; k < k_range_.end; k += k_range_.step) {
      char* stage = pipeline_.advance([&](char* free) { fill_next(free); });
      if (k + lead_ < k_range_.end) multiply(stage, k + lead_);
    }
  }

  // The same with fragments double-buffered in registers: `read(stage, k_block)` loads one while the one
  // before is multiplied, so MMAs never wait for a barrier. It fills stages past the end of K too, because
  // copies behind a branch could not be interleaved with the MMAs.
  template <int kKBlocks, class Read, class Multiply>
  FMHA_DEVICE void for_each_k_block(Read read, Multiply multiply) {
    char* free;
    const auto advance = [&] { return pipeline_.advance([&](char* used) { free = used; }); };
    char* stage = advance();
    auto operands = read(stage, 0);
#pragma unroll 1
    for (int k = k_range_.first; k < k_range_.end; k += k_range_.step, next_ += k_range_.step) {
#pragma unroll
      for (int k_block = 1; k_block <= kKBlocks; ++k_block) {
        if (k_block == kKBlocks) stage = advance();
        const auto following = read(stage, k_block % kKBlocks);
        if (k_block == kKBlocks / 2) fill_(free, next_);
        multiply(operands);
        operands = following;
      }
    }
    pipeline_.finish();
  }

 private:
  FMHA_DEVICE void fill_next(char* stage) {
    if (next_ >= k_range_.end) return;
    fill_(stage, next_);
    next_ += k_range_.step;
  }

  CpAsyncPipeline<kStageBytes, kStages> pipeline_;
  KRange k_range_;
  int lead_, next_;
  Fill fill_;
};

}  // namespace fmha
