// Every small band, span of rows and block width, against the dense mask.
#include "attention/params/band.h"

#include <initializer_list>

#include "check.h"

using namespace fmha;

Band dense(int queries, int keys) { return {queries, keys, -Band::kUnlimited, Band::kUnlimited}; }
Band causal(int queries, int keys) { return {queries, keys, -Band::kUnlimited, 0}; }

template <class Visible>
void check_against(Band band, Visible inside) {
  const auto visible = [&](int row, int column) {
    return row < band.rows && column >= 0 && column < band.columns && inside(row, column);
  };
  for (int first = 0; first < band.rows + 3; ++first) {
    for (int column = -2; column < band.columns + 3; ++column) {
      CHECK(band.seen_by(first).contains(column) == visible(first, column));
    }
    for (int end = first + 1; end < band.rows + 4; ++end) {
      for (int width = 1; width <= 4; ++width) {
        const Span touched = blocks_touching(band.seen_by_any({first, end}), width);
        const Span full = blocks_within(band.seen_by_all({first, end}), width);
        for (int block = 0; block * width < band.columns + 2 * width; ++block) {
          int count = 0;
          for (int row = first; row < end; ++row) {
            for (int i = 0; i < width; ++i) count += visible(row, block * width + i);
          }
          CHECK(touched.contains(block) == (count > 0));
          CHECK(full.contains(block) == (count == (end - first) * width));
        }
      }
    }
  }
}

template <class Visible>
void check_both_ways(Band band, Visible inside) {
  check_against(band, inside);
  check_against(band.transposed(), [&](int row, int column) { return inside(column, row); });
}

void check_corners(Band whole) {
  for (int rows = -1; rows <= whole.rows + 1; ++rows)
    for (int columns = -1; columns <= whole.columns + 1; ++columns)
      for (const int offset : {-kMaxLength, -5, -2, -1, 0, 1, 3, 6, kMaxLength}) {
        const Band band = whole.within(rows, columns, offset);
        CHECK(band.rows == clamp(rows, 0, whole.rows) && band.columns == clamp(columns, 0, whole.columns));
        check_both_ways(
            band, [=](int i, int j) { return whole.low <= j - i - offset && j - i - offset <= whole.high; });
      }
}

// A traced window may have any sides, and so may leave nothing.
void check_narrowed(Band whole) {
  constexpr int kLeast = -2147483647 - 1, kMost = 2147483647;
  for (const int left : {kLeast, -3, -1, 0, 2, kMost})
    for (const int right : {kLeast, -2, 0, 1, kMost})
      for (const int offset : {-kMaxLength + 9, -2, 0, 3, kMaxLength - 9}) {
        const Band band = whole.narrowed(left, right).within(whole.rows, whole.columns, offset);
        const Band other =
            whole.transposed().narrowed(right, left).within(whole.columns, whole.rows, -offset);
        for (int i = 0; i < whole.rows; ++i)
          for (int j = 0; j < whole.columns; ++j) {
            const i64 distance = j - i - offset;
            const bool visible = distance >= -i64(left) && distance <= right && distance <= whole.high;
            CHECK(band.seen_by(i).contains(j) == visible && other.seen_by(j).contains(i) == visible);
            CHECK(!visible || band.seen_by_any({0, i + 1}).contains(j));
            CHECK(visible || !band.seen_by_all({0, i + 1}).contains(j));
          }
      }
}

int main() {
  for (const Band whole : {dense(4, 5), causal(5, 4)}) check_narrowed(whole);
  for (const Band whole : {dense(4, 5), causal(4, 5), Band{5, 4, -1, 2}}) check_corners(whole);
  for (int rows = 1; rows <= 8; ++rows) {
    for (int columns = 1; columns <= 8; ++columns) {
      check_both_ways(dense(rows, columns), [](int, int) { return true; });
      check_both_ways(causal(rows, columns), [](int query, int key) { return key <= query; });
      for (int low = -rows; low <= columns; ++low) {
        for (int high = low; high <= columns; ++high) {
          check_both_ways({rows, columns, low, high},
                          [=](int i, int j) { return i + low <= j && j <= i + high; });
        }
      }
    }
  }
  // The sanitizer watches for overflow at the longest length.
  const Band longest = dense(kMaxLength, kMaxLength);
  for (const Band band : {longest, longest.transposed()}) {
    CHECK(blocks_touching(band.seen_by_any({kMaxLength - 1, kMaxLength + 255}), 64).size() ==
          kMaxLength / 64);
    CHECK(band.seen_by(kMaxLength - 1).size() == kMaxLength);
  }
  report();
}
