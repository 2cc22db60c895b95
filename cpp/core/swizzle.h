// The layout of a 16-bit tile in shared memory, as TMA writes it and wgmma reads it.
#pragma once

#include "core/base.h"

namespace fmha::swizzle {

// A tile is a sequence of slabs, each 64 columns wide and as tall as the tile.
constexpr int kSlabColumns = 64;
constexpr int kRowBytes = 128;
constexpr int kPeriodBytes = 8 * kRowBytes;  // The pattern repeats every 8 rows; tiles are aligned to that.

FMHA_CONSTEXPR int slabs(int columns) { return ceil_div(columns, kSlabColumns); }
FMHA_CONSTEXPR int tile_bytes(int rows, int columns) { return slabs(columns) * rows * kRowBytes; }

// The byte offset of a cell in a tile of `rows` rows. Each row permutes its 16-byte pieces differently, so
// that 8 rows of one column fall in different banks.
FMHA_CONSTEXPR int offset(int rows, int row, int column) {
  return (floor_div(column, kSlabColumns) * rows + row) * kRowBytes +
         (((column & 63) * 2) ^ ((row & 7) * 16));
}

}  // namespace fmha::swizzle
