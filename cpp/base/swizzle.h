// The 128-byte swizzle of tiles in shared memory. TMA writes it and wgmma reads it. The warp family uses it
// too, since cp.async is fast only if a cache line of global memory stays contiguous.
#pragma once

#include "base/base.h"

namespace fmha::swizzle {

// A tile is a sequence of slabs, each 128 bytes wide and as tall as the tile.
constexpr int kRowBytes = 128;
constexpr int kSlabColumns = kRowBytes / 2;  // Of 16-bit values.
constexpr int kPeriodBytes = 8 * kRowBytes;  // The pattern repeats; wgmma needs tiles aligned to that.

FMHA_CONSTEXPR int slab_columns(int value_bytes) { return kRowBytes / value_bytes; }
FMHA_CONSTEXPR int slabs(int columns, int value_bytes = 2) {
  return ceil_div(columns * value_bytes, kRowBytes);
}
FMHA_CONSTEXPR int tile_bytes(int rows, int columns, int value_bytes = 2) {
  return slabs(columns, value_bytes) * rows * kRowBytes;
}

// Each row permutes its 16-byte pieces differently, so that 8 rows of one column fall in different banks.
// Rows of half the width have TMA's 64-byte swizzle.
template <int kBytes = kRowBytes>
FMHA_CONSTEXPR int in_row(int row, int byte) {
  return byte ^ ((row & 7) / (kRowBytes / kBytes) * 16);
}

// The byte offset of a cell in a tile of `rows` rows.
FMHA_CONSTEXPR int offset(int rows, int row, int column, int value_bytes = 2) {
  const int columns = slab_columns(value_bytes);
  return (floor_div(column, columns) * rows + row) * kRowBytes +
         in_row(row, (column & (columns - 1)) * value_bytes);
}

}  // namespace fmha::swizzle
