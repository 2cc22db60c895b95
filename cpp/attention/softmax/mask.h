// Applies every mask to a warp's block of scores.
#pragma once

#include "attention/softmax/mods.h"

namespace fmha {

// A warp's rows seldom span more than two segments, so it takes a ballot of the columns for each distinct id.
template <class Frag>
FMHA_DEVICE void apply_segments(u32 (&visible)[2], const Frag& frag, int first_column) {
  const int *row_ids = frag.row_segments(), *column_ids = frag.column_segments();
  int waiting[] = {load_operand(row_ids + frag.clamped_row(0)), load_operand(row_ids + frag.clamped_row(1))};
  int in_own_slot[4];
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    in_own_slot[lane] = load_operand(
        column_ids + least(first_column + fragment::column(lane, ptx::lane()), frag.columns() - 1));
  }
  u32 alike[2] = {};
  while (ptx::any_lane(greatest(waiting[0], waiting[1]) >= 0)) {
    int id = greatest(waiting[0], waiting[1]);
#pragma unroll
    for (int bit = 4; bit < kWarpSize; bit *= 2) id = greatest(id, ptx::shuffle_xor(id, bit));
    u32 slots = 0;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const u32 votes = ptx::ballot(in_own_slot[lane] == id);
      if (ptx::lane() % 4 == lane) slots = votes;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (waiting[half] == id) alike[half] = slots, waiting[half] = -1;
    }
  }
  visible[0] &= alike[0], visible[1] &= alike[1];
}

// For a warp that runs ahead of those that mask the block, for so many rows.
template <class Frag>
FMHA_DEVICE void prefetch_segments(const Frag& frag, int rows, Block block) {
  prefetch_run(frag.row_segments(), frag.rows(), frag.first_row, rows);
  prefetch_run(frag.column_segments(), frag.columns(), block.index * Frag::kColumns, Frag::kColumns);
}

// The masks that the block mask summarises. `visible` has a bit for each of a lane's slots, in up to 128
// `columns` from `first_column` on.
template <class Frag>
FMHA_DEVICE void apply_element_masks(u32 (&visible)[2], const Frag& frag, int first_column, int columns) {
  if constexpr (Frag::kFeatures.mask) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int matrix = frag.matrix_in(frag.extras.mask_layout, half);
      visible[half] &= frag.extras.mask.slots(matrix, frag.row(half), first_column, ptx::lane());
    }
  }
  if constexpr (Frag::kFeatures.segments) apply_segments(visible, frag, first_column);
  if constexpr (Frag::kFeatures.mods.mask) apply_mask_mod(visible, frag, first_column, columns);
}

// A lane's cells of a partial block.
struct CellMask {
  u32 visible[2];  // A bit for each slot.

  template <int kColumns>
  FMHA_DEVICE void fill_masked(Accumulator<kColumns>& values, float filler) const {
    values.for_each([&](float& value, int half, int slot) {
      if (!(visible[half] & 1u << slot)) value = filler;
    });
  }
};

template <class Frag>
class WarpMask {
  static constexpr int kColumns = Frag::kColumns;
  static_assert(kColumns <= 128, "a word has a bit for each of a lane's columns");

 public:
  // `band` is this batch's. `rows` starts at the warp's first row, and may omit rows that are never stored.
  FMHA_DEVICE WarpMask(const Band& band, Span rows)
      : band_(band), full_blocks_(blocks_within(band.seen_by_all(rows), kColumns)) {}

  FMHA_DEVICE bool is_partial(Block block) const {
    return block.partial || !full_blocks_.contains(block.index);
  }

  FMHA_DEVICE CellMask cells(const Frag& frag, Block block) const {
    const int first = block.index * kColumns;
    CellMask mask{~0u, ~0u};
    if (!Frag::kFeatures.has_block_mask() || !full_blocks_.contains(block.index)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Span seen = band_.seen_by(frag.row(half));
        mask.visible[half] = fragment::slots_in({seen.begin - first, seen.end - first}, ptx::lane());
      }
    }
    if (block.partial) apply_element_masks(mask.visible, frag, first, kColumns);
    return mask;
  }

 private:
  Band band_;
  Span full_blocks_;
};

}  // namespace fmha
