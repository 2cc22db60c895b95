// A dense mask at one bit a cell, in the order of a lane's accumulator. Broadcast axes are not expanded.
#pragma once

#include "base/base.h"

namespace fmha {

// A group is 128 columns. Each of its rows has a word for each of the four lanes that share the row, with a
// bit for each of that lane's slots (base/fragment.h).
struct MaskBits {
  static constexpr int kGroupColumns = 128, kLanes = 4;

  u32* words;
  int matrices, rows, columns;

  FMHA_CONSTEXPR int groups() const { return ceil_div(columns, kGroupColumns); }

  // The last row and group stand for all that follow, which is also how a single one is broadcast.
  FMHA_CONSTEXPR u32* row_of(int matrix, int row, int group) const {
    return words +
           ((i64(matrix) * groups() + least(group, groups() - 1)) * rows + least(row, rows - 1)) * kLanes;
  }

  // A lane's 32 slots from `first_column` on, which is a multiple of 8.
  FMHA_CONSTEXPR u32 slots(int matrix, int row, int first_column, int lane) const {
    const u32 group = u32(first_column) / kGroupColumns, skipped = u32(first_column) % kGroupColumns / kLanes;
    const u64 low = row_of(matrix, row, group)[lane % kLanes],
              high = row_of(matrix, row, group + 1)[lane % kLanes];
    return u32((high << 32 | low) >> skipped);
  }
};

}  // namespace fmha
