// Matrices in shared memory that a block's own threads fill, as the warp family uses them.
#pragma once

#include "core/warp_tiling.h"
#include "ptx/memory.h"
#include "ptx/target.h"
#include "tile/global.h"

namespace fmha {

// Starts a copy to shared memory, or makes it at once where the hardware cannot. Unless `inside`, it writes
// zeros.
template <int kBytes>
FMHA_DEVICE void stage_bytes(void* to, const void* from, bool inside) {
  if constexpr (ptx::kInstructionSet >= 80 && kBytes >= 4) {
    ptx::start_copy<kBytes>(to, from, inside);
  } else if constexpr (kBytes >= 4) {
    using Run = Vector<u32, kBytes / 4>;
    *static_cast<Run*>(to) = inside ? *static_cast<const Run*>(from) : Run{};
  } else {
    *static_cast<u16*>(to) = inside ? *static_cast<const u16*>(from) : 0;
  }
}

// A window on a swizzled tile of kRows rows. Coordinates are those of the tile as stored; kTransposed only
// tells a product how to read it.
template <DType kType, int kRows, bool kTransposed = false>
struct StagedTile {
  static constexpr int kValueBytes = bytes_of(kType), kSlabColumns = swizzle::kRowBytes / kValueBytes;

  char* bytes;
  int distance = 0;  // To the window's first row and slab. As a constant, it becomes part of an instruction.
  int flip = 0;      // Where in that slab the window starts, in bytes.

  FMHA_DEVICE StagedTile<kType, kRows, !kTransposed> transposed() const { return {bytes, distance, flip}; }

  // `row` is a multiple of 8. `column` starts a slab, or is a multiple of a power of two that covers the
  // window.
  FMHA_DEVICE StagedTile from(int row, int column) const {
    return {bytes, distance + (floor_div(column, kSlabColumns) * kRows + row) * swizzle::kRowBytes,
            flip ^ (column & (kSlabColumns - 1)) * kValueBytes};
  }

  // The same window, for when its corner is known only at run time.
  FMHA_DEVICE StagedTile rebased() const { return {bytes + distance, 0, flip}; }

  // A lane's own cell in the window's first slab, without and with `distance`.
  FMHA_DEVICE char* own(int row, int column) const {
    return bytes + ((row * swizzle::kRowBytes + swizzle::in_row(row, column * kValueBytes)) ^ flip);
  }
  FMHA_DEVICE char* cell(int row, int column) const { return own(row, column) + distance; }

  // All kThreads threads start to copy kColumns columns from `first_column` on. What lies outside the array
  // arrives as zeros.
  template <int kThreads, int kColumns, int kDim>
  FMHA_DEVICE void load(GlobalRows<const Element<kType>, kDim> rows, int first_column) const {
    // Adjacent threads share a cache line of one row.
    constexpr int kLineColumns = (kColumns * kValueBytes <= 64 ? 64 : 128) / kValueBytes;
    constexpr int kRunBytes = access_bytes(kDim * kValueBytes),
                  kLineThreads = kLineColumns * kValueBytes / kRunBytes;
    constexpr int kRowsAtOnce = kThreads / kLineThreads;
    const int own_row = floor_div(ptx::thread_index(), kLineThreads);
    const int own_column = (ptx::thread_index() & (kLineThreads - 1)) * (kRunBytes / kValueBytes);
    const Element<kType>* source = rows.first + own_row * rows.stride + first_column + own_column;
    // Narrow copies are many, and unrolling them all would only slow the compiler.
#pragma unroll(kRunBytes == 16 ? kRows : 2)
    for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * rows.stride) {
      if (kRows % kRowsAtOnce != 0 && row + own_row >= kRows) break;
#pragma unroll
      for (int column = 0; column < kColumns; column += kLineColumns) {
        if (column + kLineColumns > kColumns && column + own_column >= kColumns) break;
        const bool inside =
            own_row < rows.count - row && (kDim % kColumns == 0 || first_column + column + own_column < kDim);
        stage_bytes<kRunBytes>(from(row & ~7, column).cell(own_row + (row & 7), own_column), source + column,
                               inside);
      }
    }
  }
};

// Buffers that take turns: all threads fill one while they use the other.
template <int kStageBytes>
class Stages {
  static_assert(kWarpStages == 2);

 public:
  FMHA_DEVICE explicit Stages(char* memory) : memory_(memory) {}

  // The stage that `advance` returns next.
  FMHA_DEVICE char* filling() const { return memory_ + filling_; }

  // Waits for every copy so far, calls `fill(stage)` on the stage that was in use, and returns the other.
  template <class Fill>
  FMHA_DEVICE char* advance(Fill fill) {
    if constexpr (ptx::kInstructionSet >= 80) ptx::finish_copies();
    ptx::sync_block();
    char* ready = filling();
    filling_ ^= kStageBytes;
    fill(filling());
    return ready;
  }

 private:
  char* memory_;
  int filling_ = 0;
};

}  // namespace fmha
