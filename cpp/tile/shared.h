// Tiles in shared memory that TMA loads and stores, and wgmma reads.
#pragma once

#include "base/swizzle.h"
#include "ptx/tma.h"
#include "tile/registers.h"

namespace fmha {

// A kRows x kColumns view of a tile of kTileRows rows, as a wgmma operand.
template <DType kType, int kRows, int kColumns, int kTileRows, bool kTransposed = false>
struct SharedView {
  static constexpr int kSlabColumns = swizzle::slab_columns(bytes_of(kType));
  u32 address_over_16;

  static FMHA_DEVICE SharedView at(const char* bytes) { return {ptx::address_over_16(bytes)}; }

  // With an address that the compiler cannot see. Otherwise it keeps every descriptor of a tile that a loop
  // reuses in registers, and spills.
  FMHA_DEVICE SharedView opaque() const { return {u32(ptx::uniform(address_over_16))}; }

  // `first` is a multiple of the view's width, which is a power of two.
  FMHA_DEVICE SharedView from_column(int first) const {
    return {address_over_16 + swizzle::offset(kTileRows, 0, first, bytes_of(kType)) / 16};
  }
  // `first` is a multiple of 8.
  template <int kCount>
  FMHA_DEVICE SharedView<kType, kCount, kColumns, kTileRows> rows(int first) const {
    return {address_over_16 + first * (swizzle::kRowBytes / 16)};
  }
  // `first` starts a slab.
  template <int kCount>
  FMHA_DEVICE SharedView<kType, kRows, kCount, kTileRows> columns(int first) const {
    return {address_over_16 + floor_div(first, kSlabColumns) * (kTileRows * swizzle::kRowBytes / 16)};
  }
  FMHA_DEVICE auto slab(int index) const { return columns<kSlabColumns>(index * kSlabColumns); }
  FMHA_DEVICE SharedView<kType, kRows, kColumns, kTileRows, !kTransposed> transposed() const {
    return {address_over_16};
  }
};

// Columns are padded with zeros to a multiple of 16, and of the K of a wgmma.
template <DType kType, int kRows, int kDataColumns>
struct alignas(swizzle::kPeriodBytes) SharedTile {
  static constexpr int kHeight = kRows,
                       kColumns = round_up(kDataColumns, greatest(fragment::mma_k(kType), 16));
  static constexpr int kSlabColumns = swizzle::slab_columns(bytes_of(kType)),
                       kBytes = swizzle::tile_bytes(kRows, kColumns, bytes_of(kType));
  char bytes[kBytes];

  static FMHA_CONSTEXPR int offset(int row, int column) {
    return swizzle::offset(kRows, row, column, bytes_of(kType));
  }

  FMHA_DEVICE auto view() const { return SharedView<kType, kRows, kColumns, kRows>::at(bytes); }

  // Starts a copy of one head's rows, to `first_row` on. The map's box has those rows, and one slab.
  template <bool kEvictFirst = false>
  FMHA_DEVICE void load(const TensorMap& map, int batch, int row, int head, ptx::Mbarrier& done,
                        int first_column = 0, int first_row = 0) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      char* to = bytes + first_row * swizzle::kRowBytes + offset(0, column);
      const ptx::BoxOrigin at{batch, row, head, first_column + column};
      kEvictFirst ? ptx::tma_load_evict_first(to, map, at, done) : ptx::tma_load(to, map, at, done);
    }
  }

  // Prefetches into L2 what `load` would read.
  static FMHA_DEVICE void prefetch(const TensorMap& map, int batch, int row, int head) {
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      ptx::tma_prefetch(map, {batch, row, head, column});
    }
  }

  // Starts a copy of the first kCount columns to global memory. Cells outside the array are dropped.
  template <int kCount>
  FMHA_DEVICE void store(const TensorMap& map, ptx::BoxOrigin at) const {
#pragma unroll
    for (int column = 0; column < kCount; column += kSlabColumns) {
      ptx::tma_store(map, {at.batch, at.row, at.head, at.column + column}, bytes + offset(0, column));
    }
  }

  // Writes the first kCount 16-bit columns of 16 rows, where `pair(i)` gives register i of their FragmentA.
  template <int kCount, class Pair>
  FMHA_DEVICE void write(Pair pair) {
#pragma unroll
    for (int i = 0; i < kCount / 16; ++i) {
      const u32 pairs[] = {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)};
      ptx::stmatrix(bytes + own_offset(0, 16 * i), pairs);
    }
  }

  // Reads the warp's 16 rows, from `first_row` on.
  FMHA_DEVICE void read(RegisterOperand<kType, kColumns>& to, int first_row) const {
#pragma unroll
    for (int i = 0; i < to.kSize / 4; ++i) {
      ptx::ldmatrix(to.x + 4 * i, bytes + own_offset(first_row, fragment::mma_k(kType) * i));
    }
  }

  // Reads 16 columns of 16-bit values, from `first_column` on, as the warp's 16 rows.
  FMHA_DEVICE void read_transposed(FragmentA<kType, kRows>& to, int first_column) const {
    const char* first = bytes + own_transposed_offset(first_column);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i)
      ptx::ldmatrix<true>(to.x + 4 * i, first + 16 * i * swizzle::kRowBytes);
  }

  FMHA_DEVICE void write_transposed(const FragmentA<kType, kRows>& from, int first_column) {
    char* first = bytes + own_transposed_offset(first_column);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      ptx::stmatrix_transposed(first + 16 * i * swizzle::kRowBytes, from.x + 4 * i);
    }
  }

 private:
  // The address that this lane gives when a warp moves the 16 rows of 32 bytes with this corner.
  static FMHA_DEVICE int own_offset(int row, int column) {
    return offset(row + ptx::lane() % 16, column + ptx::lane() / 16 * (fragment::mma_k(kType) / 2));
  }
  static FMHA_DEVICE int own_transposed_offset(int column) {
    return offset(ptx::lane() % 8 + ptx::lane() / 16 * 8, column + ptx::lane() / 8 % 2 * 8);
  }
};

}  // namespace fmha
