// Applies the mask to a warp's block of scores.
#pragma once

#include "core/band.h"
#include "tile/registers.h"

namespace fmha {

// The mask of 16 rows, over blocks of kColumns columns.
template <int kColumns>
class WarpMask {
  static_assert(kColumns < 256, "fragment::slots_in has a bit for each of a lane's columns");

 public:
  // `rows` starts at the warp's first row, and may stop short where later rows' results are thrown away.
  FMHA_DEVICE WarpMask(const Band& band, Span rows)
      : band_(band), first_row_(rows.begin), full_blocks_(blocks_within(band.seen_by_all(rows), kColumns)) {}

  FMHA_DEVICE bool hides_some_of(int block) const { return !full_blocks_.contains(block); }

  FMHA_DEVICE void fill_hidden(Accumulator<kColumns>& values, int block, float filler) const {
    u64 visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span seen = band_.seen_by(first_row_ + fragment::row(ptx::lane(), half));
      visible[half] =
          fragment::slots_in({seen.begin - block * kColumns, seen.end - block * kColumns}, ptx::lane());
    }
    values.for_each([&](float& value, int half, int slot) {
      if (!(u32(visible[half] >> slot / 32 * 32) & 1u << slot % 32)) value = filler;
    });
  }

 private:
  const Band& band_;
  int first_row_;
  Span full_blocks_;
};

}  // namespace fmha
