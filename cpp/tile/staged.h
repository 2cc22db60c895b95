// Tiles in shared memory that a block's own threads fill, and their pipeline.
#pragma once

#include "base/operand.h"
#include "base/warp_tiling.h"
#include "ptx/memory.h"
#include "ptx/target.h"
#include "tile/global.h"
#include "tile/widen.h"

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
  // arrives as zeros. An array of 8-bit values for a 16-bit tile also needs `widen`.
  template <int kThreads, int kColumns, class Rows>
  FMHA_DEVICE void load(Rows rows, int first_column) const {
    using Share = CopyShare<kThreads, kColumns, Rows>;
    constexpr int kDim = Rows::kDim;
    const int own_row = Share::row(), own_column = Share::column();
    RowCursor<Rows, Share::kRowsAtOnce, greatest(kWarpSize / Share::kLineThreads, 1)> cursor{
        rows, own_row, first_column + own_column};
    // Narrow copies are many, and unrolling them all would only slow the compiler.
#pragma unroll(Share::kCopyBytes == 16 ? kRows : 2)
    for (int row = 0; row < kRows; row += Share::kRowsAtOnce) {
      if (kRows % Share::kRowsAtOnce != 0 && row + own_row >= kRows) break;
      const bool has_row = cursor.move_to(row);
#pragma unroll
      for (int column = 0; column < kColumns; column += Share::kLineColumns) {
        if (column + Share::kLineColumns > kColumns && column + own_column >= kColumns) break;
#pragma unroll(Share::kCopyBytes == 1 ? 1 : 8)
        for (int byte = 0; byte < Share::kOwnBytes; byte += Share::kCopyBytes) {
          const bool inside =
              has_row && (kDim % kColumns == 0 || first_column + column + own_column + byte < kDim);
          copy_async<Share::kCopyBytes>(copied_to<Share>(row, column) + byte, cursor.source + column + byte,
                                        inside);
        }
      }
    }
  }

  // Once a thread's own copies have landed, this widens them in place. It needs no barrier before it, since
  // the bytes that a warp overwrites are those that it copied.
  template <int kThreads, int kColumns, class Rows>
  FMHA_DEVICE void widen() const {
    using Share = CopyShare<kThreads, kColumns, Rows>;
    if constexpr (Share::kWidens) {
      constexpr int kLines = ceil_div(kColumns, Share::kLineColumns),
                    kRuns = ceil_div(kRows, Share::kRowsAtOnce) * kLines, kAtOnce = least(kRuns, 4);
      const int own_row = Share::row(), own_column = Share::column();
      // A line's second slab has the banks of its first, and so do the halves that adjacent rows read. To
      // avoid conflicts, half of the threads take the upper half of their run first.
      const bool second_slab = own_column >= kSlabColumns;
      const int upper_first = Share::kLineThreads == 8 ? second_slab ^ (own_row & 1) : 0;
      const auto row_of = [](int run) { return run / kLines * Share::kRowsAtOnce; };
      const auto column_of = [](int run) { return run % kLines * Share::kLineColumns; };
      const auto exists = [&](int run) {
        return run < kRuns && (kRows % Share::kRowsAtOnce == 0 || row_of(run) + own_row < kRows) &&
               (column_of(run) + Share::kLineColumns <= kColumns || column_of(run) + own_column < kColumns);
      };
#pragma unroll
      for (int first = 0; first < kRuns; first += kAtOnce) {
        Vector<u32, 2> halves[2 * kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const int run = first + i / 2;
          const char* own = copied_to<Share>(row_of(run), column_of(run)) + 8 * (i % 2 ^ upper_first);
          if (exists(run)) halves[i] = *reinterpret_cast<const Vector<u32, 2>*>(own);
        }
        ptx::sync_warp();
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const int run = first + i / 2, row = row_of(run),
                    column = own_column % kSlabColumns + 8 * (i % 2 ^ upper_first);
          char* to = from(row & ~7, column_of(run)).cell(own_row + (row & 7), column) +
                     second_slab * kRows * swizzle::kRowBytes;
          if (exists(run))
            *reinterpret_cast<Vector<u32, 4>*>(to) = widened_bytes<kType, typename Rows::Value>(halves[i]);
        }
      }
    }
  }

 private:
  // A thread's share of a copy. Adjacent threads share a cache line of one row.
  template <int kThreads, int kColumns, class Rows>
  struct CopyShare {
    static constexpr int kStoredBytes = sizeof(typename Rows::Value);
    static constexpr bool kWidens = kStoredBytes < kValueBytes;
    static constexpr int kCopyBytes = access_bytes(Rows::kDim * kStoredBytes),
                         kOwnBytes = kWidens ? 16 : kCopyBytes;
    static constexpr int kLineThreads =
        least((kColumns * kStoredBytes <= 64 ? 64 : 128) / kOwnBytes, kThreads);
    static constexpr int kLineColumns = kLineThreads * kOwnBytes / kStoredBytes,
                         kRowsAtOnce = kThreads / kLineThreads;

    static FMHA_DEVICE int row() { return floor_div(ptx::thread_index(), kLineThreads); }
    static FMHA_DEVICE int column() {
      return (ptx::thread_index() & (kLineThreads - 1)) * (kOwnBytes / kStoredBytes);
    }
  };

  // Where this thread copies to, for the lines with that corner. A line of 8-bit values stays in one piece,
  // in the first of the two slabs that it will fill.
  template <class Share>
  FMHA_DEVICE char* copied_to(int row, int column) const {
    return from(row & ~7, column).cell(Share::row() + (row & 7), Share::column() >> Share::kWidens);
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

  // Waits for the next stage, calls `fill(stage)` on the one that was in use, and returns the next. Each
  // thread may first work on its own copies, in `landed(stage)`.
  template <class Fill, class... Landed>
  FMHA_DEVICE char* advance(Fill fill, Landed... landed) {
    wait_for_all_but<kCount - 2>();
    (landed(filling()), ...);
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
