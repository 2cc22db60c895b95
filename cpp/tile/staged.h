// Tiles in shared memory that a block's own threads fill, and their pipeline. The warp family uses them.
#pragma once

#include "base/operand.h"
#include "base/warp_tiling.h"
#include "ptx/memory.h"
#include "ptx/target.h"
#include "tile/global.h"

namespace fmha {

// cp.async, or a plain load and store where that cannot be used. Unless `inside`, it writes zeros.
template <int kBytes>
FMHA_DEVICE void copy_async(void* to, const void* from, bool inside) {
  if constexpr (ptx::kInstructionSet >= 80 && kBytes >= 4 && !kMisalignedOperands) {
    ptx::cp_async<kBytes>(to, from, inside);
  } else if constexpr (kBytes >= 4) {
    using Run = Vector<u32, kBytes / 4>;
    *static_cast<Run*>(to) = inside ? load_operand(static_cast<const Run*>(from)) : Run{};
  } else {
    using Run = Element<kBytes == 2 ? DType::kFloat16 : DType::kInt8>;
    *static_cast<Run*>(to) = inside ? load_operand(static_cast<const Run*>(from)) : 0;
  }
}

// A view into a swizzled tile of kRows rows. Coordinates are those of the tile as stored; kTransposed only
// tells an MMA how to read it.
template <DType kType, int kRows, bool kTransposed = false>
struct StagedTile {
  static constexpr int kValueBytes = bytes_of(kType), kSlabColumns = swizzle::kRowBytes / kValueBytes;

  char* bytes;
  int distance = 0;  // Bytes to the view's first row and slab. If constant, it is an immediate offset.
  int flip = 0;      // Where in that slab the view starts, in bytes. It is XORed into addresses.

  FMHA_DEVICE StagedTile<kType, kRows, !kTransposed> transposed() const { return {bytes, distance, flip}; }

  // `row` is a multiple of 8. `column` starts a slab, or is a multiple of a power of two that covers the
  // view.
  FMHA_DEVICE StagedTile from(int row, int column) const {
    return {bytes, distance + (floor_div(column, kSlabColumns) * kRows + row) * swizzle::kRowBytes,
            flip ^ (column & (kSlabColumns - 1)) * kValueBytes};
  }

  // The same view with `distance` folded into the pointer, for when it is known only at run time.
  FMHA_DEVICE StagedTile rebased() const { return {bytes + distance, 0, flip}; }

  // The address of an element in the view's first slab, without and with `distance`.
  FMHA_DEVICE char* own(int row, int column) const {
    return bytes + ((row * swizzle::kRowBytes + swizzle::in_row(row, column * kValueBytes)) ^ flip);
  }
  FMHA_DEVICE char* cell(int row, int column) const { return own(row, column) + distance; }

  // In the operand's coordinates, which are swapped if it is transposed.
  template <class T = Element<kType>>
  FMHA_DEVICE T read(int row, int column) const {
    return *reinterpret_cast<const T*>(kTransposed ? cell(column, row) : cell(row, column));
  }

  // All kThreads threads start to copy kColumns columns from `first_column` on. What lies outside the array
  // arrives as zeros.
  template <int kThreads, int kColumns, class Rows>
  FMHA_DEVICE void load(Rows rows, int first_column) const {
    // Adjacent threads share a cache line of one row.
    constexpr int kDim = Rows::kDim, kRunBytes = access_bytes(kDim * kValueBytes);
    constexpr int kLineThreads = least((kColumns * kValueBytes <= 64 ? 64 : 128) / kRunBytes, kThreads);
    constexpr int kLineColumns = kLineThreads * kRunBytes / kValueBytes,
                  kRowsAtOnce = kThreads / kLineThreads;
    const int own_row = floor_div(ptx::thread_index(), kLineThreads);
    const int own_column = (ptx::thread_index() & (kLineThreads - 1)) * (kRunBytes / kValueBytes);
    const auto source_of = [&](int row) { return rows.at(row + own_row) + first_column + own_column; };
    const Element<kType>* source = source_of(0);
    // Narrow copies are many, and unrolling them all would only slow the compiler.
#pragma unroll(kRunBytes == 16 ? kRows : 2)
    for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * rows.stride()) {
      if (kRows % kRowsAtOnce != 0 && row + own_row >= kRows) break;
      if (Rows::kRun < kRows && row > 0 && row % Rows::kRun == 0) source = source_of(row);
#pragma unroll
      for (int column = 0; column < kColumns; column += kLineColumns) {
        if (column + kLineColumns > kColumns && column + own_column >= kColumns) break;
        const bool inside = rows.from(row).has(own_row) &&
                            (kDim % kColumns == 0 || first_column + column + own_column < kDim);
        copy_async<kRunBytes>(from(row & ~7, column).cell(own_row + (row & 7), own_column), source + column,
                              inside);
      }
    }
  }
};

// kThreads threads start to copy a box whose corner is at `row` and `column`, and any more to its right. What
// lies outside the matrix arrives as zeros. Its rows are multiples of kRunBytes.
template <Box kBox, int kThreads, int kRunBytes = 16, int kBoxes = 1>
FMHA_DEVICE void copy_box_async(char* to, const GlobalMatrix& from, int batch, int row, int column,
                                int thread) {
  constexpr int kRowThreads = kBox.row_bytes() / kRunBytes, kRowsAtOnce = kThreads / kRowThreads;
  const int own_row = floor_div(thread, kRowThreads), own_byte = (thread & (kRowThreads - 1)) * kRunBytes;
  static_assert(!kBox.pairs_rows || kRowsAtOnce % 8 == 0);
  row += kBox.pairs_rows ? (own_row & ~7) + (own_row & 7) / 2 + own_row % 2 * 4 : own_row;
  const i64 stride = i64(from.columns) * kBox.value_bytes;
  const char* source =
      from.data + (i64(batch) * from.rows + row) * stride + i64(column) * kBox.value_bytes + own_byte;
  to += own_row * kBox.row_bytes();
#pragma unroll
  for (int box = 0; box < kBoxes;
       ++box, to += kBox.bytes(), source += kBox.row_bytes(), column += kBox.columns) {
    const int rows = column + own_byte / kBox.value_bytes < from.columns ? from.rows - row : 0;
#pragma unroll(kRunBytes == 16 ? kBox.rows : 4)
    for (int i = 0; i < kBox.rows; i += kRowsAtOnce) {
      if (i + kRowsAtOnce > kBox.rows && i + own_row >= kBox.rows) break;
      const int byte =
          kBox.swizzled ? swizzle::in_row(own_row + (kRowsAtOnce % 8 ? i : 0), own_byte) : own_byte;
      copy_async<kRunBytes>(to + byte + i * kBox.row_bytes(), source + i * stride, i < rows);
    }
  }
}

// A multistage cp.async pipeline: all threads fill the other stages while they compute on one.
template <int kStageBytes, int kCount = kWarpStages>
class CpAsyncPipeline {
 public:
  FMHA_DEVICE explicit CpAsyncPipeline(char* memory) : memory_(memory) {}

  // The stage that `advance` returns next.
  FMHA_DEVICE char* filling() const { return memory_ + filling_; }

  // Calls `fill(stage)` on all stages but the last, before the first `advance`.
  template <class Fill>
  FMHA_DEVICE void start(Fill fill) const {
#pragma unroll 1
    for (int stage = 0; stage + 1 < kCount; ++stage) {
      if (stage > 0) wait_for_all_but<kCount>();  // This only commits a group.
      fill(memory_ + stage * kStageBytes);
    }
  }

  // Waits for the next stage, calls `fill(stage)` on the one that was in use, and returns the next.
  template <class Fill>
  FMHA_DEVICE char* advance(Fill fill) {
    wait_for_all_but<kCount - 2>();
    ptx::sync_block();
    char* ready = filling();
    if constexpr (kCount == 2) {
      filling_ ^= kStageBytes;
      fill(filling());
    } else {
      constexpr int kLast = (kCount - 1) * kStageBytes;
      fill(filling_ == 0 ? memory_ + kLast : ready - kStageBytes);
      filling_ = filling_ == kLast ? 0 : filling_ + kStageBytes;
    }
    return ready;
  }

  // Waits for fills that will not be used.
  FMHA_DEVICE void finish() const { wait_for_all_but<0>(); }

 private:
  template <int kPending>
  static FMHA_DEVICE void wait_for_all_but() {
    if constexpr (ptx::kInstructionSet >= 80) ptx::cp_async_commit_and_wait<kPending>();
  }

  char* memory_;
  int filling_ = 0;
};

}  // namespace fmha
