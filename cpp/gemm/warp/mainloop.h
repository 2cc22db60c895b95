// The main loop of the warp family's products: threads fill slots along the depth, ahead of multiplying them.
#pragma once

#include "gemm/params/quantized.h"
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

  // The same in kPieces pieces a slot, where `read(slot, piece)` brings one into registers while the one
  // before is multiplied. The products then never wait for a barrier. It fills slots past the end too,
  // because copies behind a branch could not be scheduled among the products.
  template <int kPieces, class Read, class Multiply>
  FMHA_DEVICE void for_each_piece(Read read, Multiply multiply) {
    char* free;
    const auto advance = [&] { return stages_.advance([&](char* used) { free = used; }); };
    char* slot = advance();
    auto operands = read(slot, 0);
#pragma unroll 1
    for (int depth = depths_.first; depth < depths_.end; depth += depths_.step, next_ += depths_.step) {
#pragma unroll
      for (int piece = 1; piece <= kPieces; ++piece) {
        if (piece == kPieces) slot = advance();
        const auto following = read(slot, piece % kPieces);
        if (piece == kPieces / 2) fill_(free, next_);
        multiply(operands);
        operands = following;
      }
    }
    stages_.finish();
  }

 private:
  FMHA_DEVICE void fill_next(char* slot) {
    if (next_ >= depths_.end) return;
    fill_(slot, next_);
    next_ += depths_.step;
  }

  CpAsyncPipeline<kSlotBytes, kStages> stages_;
  Depths depths_;
  int lead_, next_;
  Fill fill_;
};

}  // namespace fmha
