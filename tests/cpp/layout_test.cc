// Register, shared-memory and scratch layouts each give every cell its own place.
#include <set>

#include "attention/params/backward_scratch.h"
#include "base/fragment.h"
#include "base/swizzle.h"
#include "base/tensor.h"
#include "check.h"

using namespace fmha;

void check_fragment(int columns) {
  std::set<std::pair<int, int>> seen;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int element = 0; element < columns / 2; ++element) {
      const int half = fragment::half_of(element), slot = fragment::slot_of(element);
      const int row = fragment::row(lane, half), column = fragment::column(lane, slot);
      CHECK(fragment::element(half, slot) == element);
      CHECK(row < fragment::kWarpRows && column < columns && seen.insert({row, column}).second);
    }
  }
}

void check_slot_bits() {
  constexpr int kColumns = 240;
  for (int lane = 0; lane < 8; ++lane)
    for (int begin = -10; begin < kColumns + 30; ++begin)
      for (int end = -10; end < kColumns + 30; ++end) {
        const Span span{begin, end};
        u64 expected = 0;
        for (int slot = 0; slot < kColumns / 4; ++slot)
          expected |= u64(span.contains(fragment::column(lane, slot))) << slot;
        CHECK((fragment::slots_in(span, lane) & ((1ull << kColumns / 4) - 1)) == expected);
      }
}

// The hardware's rule: bits 4 to 6 of an address are flipped by bits 7 to 9.
void check_swizzle(int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int plain = (column / 64 * rows + row) * 128 + column % 64 * 2;
      CHECK(swizzle::offset(rows, row, column) == (plain ^ (plain >> 3 & 0x70)));
      CHECK(swizzle::offset(rows, row, column) < swizzle::tile_bytes(rows, columns));
    }
  }
}

void check_lse_delta() {
  std::set<int> seen;
  for (const auto kind : {lse_delta::kLse, lse_delta::kDelta}) {
    for (int query = 0; query < 128; ++query) {
      const int offset = lse_delta::offset(kind, query);
      CHECK(offset / lse_delta::kPerQuery / 16 == query / 16 && seen.insert(offset).second);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int first = lse_delta::offset(kind, fragment::column(lane, 0));
      CHECK(first % 4 == 0);
      for (int slot = 0; slot < 4; ++slot)
        CHECK(lse_delta::offset(kind, fragment::column(lane, slot)) == first + slot);
    }
  }
}

void check_dq_accum(DqAccumLayout layout) {
  std::set<int> positions;
  for (int lane = 0; lane < kWarpSize; ++lane)
    for (int i = 0; i < 4; ++i) {
      const int position = layout.position(lane, i);
      CHECK(position < 128 && position % layout.run == i % layout.run && positions.insert(position).second);
    }
  i64 next = 0;
  for (int chunk = 0; chunk < 3; ++chunk)
    for (int dim = 0; dim < layout.dims; dim += 16)
      for (int query = 0; query < layout.chunk_queries; query += 8, next += 128)
        CHECK(layout.offset(chunk, query, dim) == next);
}

// The address that TMA forms from a ragged map's strides, as runtime/driver.cc sets them.
void check_ragged_map(bool heads_first) {
  constexpr int kBatches = 3, kRows = 5, kHeads = 4, kVectorBytes = 48;
  const Extents extents = Extents::dense(kRows, kHeads, heads_first);
  const u64 row_bytes = extents.row_stride * kVectorBytes;
  for (int batch = 0; batch < kBatches; ++batch)
    for (int length = 0; length <= kRows; ++length)
      for (int head = 0; head < kHeads; ++head)
        for (int row = 0; row < kRows; ++row) {
          const MapRows at = MapRows::of<true>(batch, extents, length);
          const u64 address = u64(at.head(head)) * kVectorBytes + (row + at.shift) * row_bytes +
                              at.batch * u64(MapRows::ragged_batch_stride(row_bytes));
          const u64 vector =
              heads_first ? (batch * kHeads + head) * kRows + row : (batch * kRows + row) * kHeads + head;
          CHECK(address == vector * kVectorBytes && (row + at.shift < MapRows::kEnd) == (row < length));
          CHECK(at.head(head) < extents.index(kBatches, 1, 0));
        }
}

int main() {
  check_ragged_map(false), check_ragged_map(true);
  for (int size = 16; size <= 256; size += 16) {
    check_fragment(size);
    for (const int columns : {16, 64, 80, 256}) check_swizzle(size, columns);
    for (const int dims : {64, 128}) check_dq_accum({size, dims, 1}), check_dq_accum({size, dims, 4});
  }
  check_slot_bits();
  check_lse_delta();
  report();
}
