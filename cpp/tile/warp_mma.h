// A warp's GEMM on one or more tiles of 16 rows, with any atom.
#pragma once

#include "tile/atoms/float.h"

namespace fmha {

// The view whose corner is at these coordinates of the operand, which may be a transposed tile.
template <DType kType, int kRows, bool kTransposed>
FMHA_DEVICE auto operand_from(StagedTile<kType, kRows, kTransposed> tile, int row, int column) {
  return kTransposed ? tile.from(column, row) : tile.from(row, column);
}

template <class Mma, class A, class B>
FMHA_DEVICE auto load_b_operand(const A& a, B b) {
  if constexpr (requires { Mma::load_b_for(a, b); }) {
    return Mma::load_b_for(a, b);
  } else {
    return Mma::load_b(b);
  }
}

// acc += a @ b, where `load_a(tile, k)` gives the atom's A fragment.
template <class Mma, int kK, int kUnrolled, int kTiles, int kN, class T, class LoadA, class B>
FMHA_DEVICE void warp_mma_of(Accumulator<kN, T> (&acc)[kTiles], LoadA load_a, B b) {
  const auto rearrange = [&] {
#pragma unroll
    for (auto& tile : acc) tile.for_each([](T& sum, int, int) { sum = Mma::rearrange(sum); });
  };
  rearrange();
#pragma unroll kUnrolled
  for (int k = 0; k < kK; k += Mma::kK) {
    decltype(load_a(0, 0)) a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) a[tile] = load_a(tile, k);
#pragma unroll
    for (int column = 0; column < kN; column += 16) {
      const auto b_frag = load_b_operand<Mma>(a[0], operand_from(b, k, column));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) Mma::mma(acc[tile].x + column / 2, a[tile], b_frag);
    }
  }
  rearrange();
}

// acc += a @ b, with `a` in shared memory.
template <Atom kAtom, int kK, int kTiles, int kN, DType kType, int kRows, bool kTransposed, class B>
FMHA_DEVICE void warp_mma(Accumulator<kN, AccumOf<kType>> (&acc)[kTiles],
                          StagedTile<kType, kRows, kTransposed> a, B b) {
  using Mma = MmaAtom<kAtom, kType>;
  // One step of these atoms is long enough to hide latencies without unrolling.
  constexpr int kUnrolled = kAtom == Atom::kFma || kAtom == Atom::kDp4a || kAtom == Atom::kVolta ? 1 : kK;
  warp_mma_of<Mma, kK, kUnrolled>(
      acc, [&](int tile, int k) { return Mma::load_a(operand_from(a, tile * fragment::kWarpRows, k)); }, b);
}

// acc += a @ b, with `a` in registers.
template <Atom kAtom, int kTiles, int kN, DType kType, int kK, class B>
FMHA_DEVICE void warp_mma(Accumulator<kN> (&acc)[kTiles], const FragmentA<kType, kK> (&a)[kTiles], B b) {
  using Mma = MmaAtom<kAtom, kType>;
  warp_mma_of<Mma, kK, kK>(acc, [&](int tile, int k) { return Mma::load_a(a[tile], k); }, b);
}

// Writes a warp's 16 rows to shared memory, for other warps' GEMMs.
template <DType kType, int kRows, int kColumns>
FMHA_DEVICE void store_fragment(StagedTile<kType, kRows> to, const FragmentA<kType, kColumns>& from) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    char* pair =
        to.from(i % 2 * 8, i / 2 * 8).cell(fragment::row(ptx::lane(), 0), fragment::column(ptx::lane(), 0));
    if constexpr (kType == DType::kFloat32) {
      *reinterpret_cast<Vector<float, 2>*>(pair) = {from.x[2 * i], from.x[2 * i + 1]};
    } else {
      *reinterpret_cast<u32*>(pair) = from.x[i];
    }
  }
}

// The A and B fragments of one K step, loaded ahead of their MMAs. The atom must not `rearrange`.
template <class Mma, int kTiles, int kN, class A, class B>
class MmaFragments {
 public:
  FMHA_DEVICE MmaFragments(A a, B b, int k) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      a_[tile] = Mma::load_a(operand_from(a, tile * fragment::kWarpRows, k));
#pragma unroll
    for (int i = 0; i < kN / 16; ++i) b_[i] = load_b_operand<Mma>(a_[0], operand_from(b, k, 16 * i));
  }

  template <class T>
  FMHA_DEVICE void mma_into(Accumulator<kN, T> (&acc)[kTiles]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kN / 16; ++i) Mma::mma(acc[tile].x + 8 * i, a_[tile], b_[i]);
    }
  }

 private:
  decltype(Mma::load_a(A{})) a_[kTiles], b_[kN / 16];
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
