// Matrix products by one warp, with one or more tiles of 16 rows, on any atom.
#pragma once

#include "tile/atoms.h"

namespace fmha {

// The window whose corner is at these coordinates of the operand, which may be a transposed tile.
template <DType kType, int kRows, bool kTransposed>
FMHA_DEVICE auto operand_from(StagedTile<kType, kRows, kTransposed> tile, int row, int column) {
  return kTransposed ? tile.from(column, row) : tile.from(row, column);
}

template <class Mma, class Left, class Window>
FMHA_DEVICE auto right_operand(const Left& a, Window b) {
  if constexpr (requires { Mma::right_for(a, b); }) {
    return Mma::right_for(a, b);
  } else {
    return Mma::right(b);
  }
}

// result += left @ b, where `left(tile, depth)` gives the atom's left operand.
template <class Mma, int kK, int kUnrolled, int kTiles, int kWidth, class Sum, class Left, class Right>
FMHA_DEVICE void warp_mma_of(Accumulator<kWidth, Sum> (&result)[kTiles], Left left, Right b) {
  const auto rearrange = [&] {
#pragma unroll
    for (auto& tile : result) tile.for_each([](Sum& sum, int, int) { sum = Mma::rearrange(sum); });
  };
  rearrange();
#pragma unroll kUnrolled
  for (int depth = 0; depth < kK; depth += Mma::kK) {
    decltype(left(0, 0)) a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) a[tile] = left(tile, depth);
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      const auto right = right_operand<Mma>(a[0], operand_from(b, depth, column));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) Mma::multiply(result[tile].x + column / 2, a[tile], right);
    }
  }
  rearrange();
}

// result += a @ b, with `a` in shared memory.
template <Atom kAtom, int kK, int kTiles, int kWidth, DType kType, int kRows, bool kTransposed, class Right>
FMHA_DEVICE void warp_mma(Accumulator<kWidth, AccumOf<kType>> (&result)[kTiles],
                          StagedTile<kType, kRows, kTransposed> a, Right b) {
  using Mma = MmaAtom<kAtom, kType>;
  // A step of the other atoms is long enough to fill the pipelines alone.
  constexpr int kUnrolled = kAtom == Atom::kFma || kAtom == Atom::kDp4a || kAtom == Atom::kVolta ? 1 : kK;
  warp_mma_of<Mma, kK, kUnrolled>(
      result,
      [&](int tile, int depth) { return Mma::left(operand_from(a, tile * fragment::kWarpRows, depth)); }, b);
}

// result += a @ b, with `a` in registers.
template <Atom kAtom, int kTiles, int kWidth, DType kType, int kK, class Right>
FMHA_DEVICE void warp_mma(Accumulator<kWidth> (&result)[kTiles], const FragmentA<kType, kK> (&a)[kTiles],
                          Right b) {
  using Mma = MmaAtom<kAtom, kType>;
  warp_mma_of<Mma, kK, kK>(result, [&](int tile, int depth) { return Mma::left(a[tile], depth); }, b);
}

// The operands of one of the atom's depths of a product, held in registers. The atom must not `rearrange`.
template <class Mma, int kTiles, int kWidth, class A, class B>
class MmaFragments {
 public:
  FMHA_DEVICE MmaFragments(A a, B b, int depth) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      left_[tile] = Mma::left(operand_from(a, tile * fragment::kWarpRows, depth));
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i)
      right_[i] = right_operand<Mma>(left_[0], operand_from(b, depth, 16 * i));
  }

  template <class Sum>
  FMHA_DEVICE void mma_into(Accumulator<kWidth, Sum> (&result)[kTiles]) const {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) Mma::multiply(result[tile].x + 8 * i, left_[tile], right_[i]);
    }
  }

 private:
  decltype(Mma::left(A{})) left_[kTiles], right_[kWidth / 16];
};

// One object for each of a warp's tiles of rows, made by `make(tile)`.
template <class T, int kTiles>
struct PerTile {
  T of[kTiles];
};
template <int kTiles, class Make>
FMHA_DEVICE auto per_tile(Make make) {
  static_assert(kTiles <= 2);
  using Result = PerTile<decltype(make(0)), kTiles>;
  if constexpr (kTiles == 1) {
    return Result{{make(0)}};
  } else {
    return Result{{make(0), make(1)}};
  }
}

}  // namespace fmha
