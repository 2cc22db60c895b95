// Applies every mask to a warp's block of scores.
#pragma once

#include "attention/strip.h"

namespace fmha {

template <class Strip>
class WarpMask {
  static constexpr int kColumns = Strip::kColumns;
  static_assert(kColumns <= 128, "a word has a bit for each of a lane's columns");

 public:
  // `band` is the batch's own. `rows` starts at the warp's first row, and may stop short where later rows'
  // results are thrown away.
  FMHA_DEVICE WarpMask(const Band& band, Span rows)
      : band_(band), full_blocks_(blocks_within(band.seen_by_all(rows), kColumns)) {}

  FMHA_DEVICE bool hides_some_of(Block block) const {
    return block.cut || !full_blocks_.contains(block.index);
  }

  FMHA_DEVICE void fill_hidden(Accumulator<kColumns>& values, const Strip& strip, Block block,
                               float filler) const {
    const int first = block.index * kColumns;
    u32 visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span seen = band_.seen_by(strip.row(half));
      visible[half] = fragment::slots_in({seen.begin - first, seen.end - first}, ptx::lane());
    }
    if (block.cut) apply_arrays(visible, strip, block);
    values.for_each([&](float& value, int half, int slot) {
      if (!(visible[half] & 1u << slot)) value = filler;
    });
  }

 private:
  // A few slots at a time, because the loads of all would take more registers than there are.
  static FMHA_DEVICE void apply_arrays(u32 (&visible)[2], const Strip& strip, Block block) {
    constexpr int kAtOnce = kColumns % 32 == 0 && !Strip::kFeatures.mask ? 8 : 4;
#pragma unroll 1
    for (int first = 0; first < kColumns / 4; first += kAtOnce) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 hidden = 0;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          hidden |= !strip.extras.template admits<Strip::kFeatures>(strip.batch, strip.head,
                                                                    strip.query(block, half, first | i),
                                                                    strip.key(block, half, first | i))
                    << i;
        }
        visible[half] &= ~(hidden << first);
      }
    }
  }

  Band band_;
  Span full_blocks_;
};

}  // namespace fmha
