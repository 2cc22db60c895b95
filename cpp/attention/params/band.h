// The causal mask, sliding window and lengths, and which blocks they leave empty, partial or full.
#pragma once

#include "base/base.h"

namespace fmha {

// Keeps every sum in `Band` inside an int.
constexpr int kMaxLength = 1 << 29;
// With 16-bit values, and no length or head dim above this, every GPU has room for the short backward pass.
constexpr int kAlwaysShort = 64;

// The blocks of `width` columns that overlap `columns`.
FMHA_CONSTEXPR Span blocks_touching(Span columns, int width) {
  if (columns.empty()) return {0, 0};
  return {floor_div(columns.begin, width), ceil_div(columns.end, width)};
}

// The blocks of `width` columns that lie wholly inside `columns`.
FMHA_CONSTEXPR Span blocks_within(Span columns, int width) {
  return {ceil_div(columns.begin, width), floor_div(columns.end, width)};
}

// Cell (row, column) of a rows x columns matrix is visible when low <= column - row <= high. Rows are
// queries, or keys after `transposed`. A band is a run-time value: one kernel serves every mask of this form.
struct Band {
  int rows, columns, low, high;

  // A limit that masks nothing at any offset.
  static constexpr int kUnlimited = 2 * kMaxLength;

  // Its top left corner, with the rows' positions moved by `offset`, which is at most kMaxLength either way.
  FMHA_CONSTEXPR Band within(int some_rows, int some_columns, int offset) const {
    return {clamp(some_rows, 0, rows), clamp(some_columns, 0, columns),
            clamp(low + offset, -kUnlimited, kUnlimited), clamp(high + offset, -kUnlimited, kUnlimited)};
  }

  // Its cells with -left <= column - row <= right. There may be none.
  FMHA_CONSTEXPR Band narrowed(int left, int right) const {
    return {rows, columns, greatest(low, -clamp(left, -kUnlimited, kUnlimited)),
            least(high, greatest(right, -kUnlimited))};
  }

  FMHA_CONSTEXPR Band transposed() const { return {columns, rows, -high, -low}; }

  // The columns that at least one of these rows sees. If low > high, there may be more.
  FMHA_CONSTEXPR Span seen_by_any(Span some) const {
    const int end = least(some.end, rows);
    if (end <= some.begin) return {0, 0};
    return clipped(some.begin + low, end + high);
  }

  // The columns that each of these rows sees. A row past the last sees none.
  FMHA_CONSTEXPR Span seen_by_all(Span some) const {
    if (some.end > rows) return {0, 0};
    return clipped(some.end - 1 + low, some.begin + high + 1);
  }

  FMHA_CONSTEXPR Span seen_by(int row) const { return seen_by_all({row, row + 1}); }

  FMHA_CONSTEXPR Span blocks_seen_by(int tile, int tile_rows, int block_columns) const {
    return blocks_touching(seen_by_any({tile * tile_rows, (tile + 1) * tile_rows}), block_columns);
  }

 private:
  FMHA_CONSTEXPR Span clipped(int begin, int end) const {
    return {clamp(begin, 0, columns), clamp(end, 0, columns)};
  }
};

}  // namespace fmha
