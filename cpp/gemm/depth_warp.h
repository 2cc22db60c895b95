// The main loop of the warp family's products: threads fill slots along the depth, ahead of multiplying them.
#pragma once

#include "core/gemm.h"
#include "tile/staged.h"

namespace fmha {

// Several groups of warps can walk in step, each `lead` further along. `fill(slot, depth)` starts the copies.
template <int kSlotBytes, int kStages, class Fill>
class DepthWalk {
 public:
  FMHA_DEVICE DepthWalk(char* slots, Depths depths, int lead, Fill fill)
      : stages_(slots), depths_(depths), lead_(lead), next_(depths.first + lead), fill_(fill) {
    stages_.start([&](char* slot) { fill_next(slot); });
  }

  template <class Multiply>
  FMHA_DEVICE void for_each(Multiply multiply) {
#pragma unroll 1
    for (int depth = depths_.first; depth < depths_.end; depth += depths_.step) {
      char* slot = stages_.advance([&](char* free) { fill_next(free); });
      if (depth + lead_ < depths_.end) multiply(slot, depth + lead_);
    }
  }

 private:
  FMHA_DEVICE void fill_next(char* slot) {
    if (next_ >= depths_.end) return;
    fill_(slot, next_);
    next_ += depths_.step;
  }

  Stages<kSlotBytes, kStages> stages_;
  Depths depths_;
  int lead_, next_;
  Fill fill_;
};

}  // namespace fmha
