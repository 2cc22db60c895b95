// The operands of a TF32 wgmma whose A is an earlier GEMM's result, and whose B has K down its rows.
//
// The instruction wants k = t and t + 4 from a lane, but an accumulator gives it columns 2t and 2t + 1. The
// order along K is free, so both operands have each 8 in the order 0, 2, 4, 6, 1, 3, 5, 7.
#pragma once

#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// Where an accumulator's element goes.
FMHA_CONSTEXPR int tf32_register_of(int element) {
  return element / 4 * 4 + element % 2 * 2 + fragment::half_of(element);
}

// Rounded to nearest, where the tensor core would truncate.
template <int kColumns>
struct Tf32FragmentA : RegisterOperand<DType::kFloat32, kColumns> {
  FMHA_DEVICE void assign(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < source.kSize; ++i) this->x[tf32_register_of(i)] = ptx::round_to_tf32(source.x[i]);
  }

  FMHA_DEVICE float get(int element) const { return ptx::from_bits(this->x[tf32_register_of(element)]); }
};

// Weights that are rounded already, in that order. Those of 16 bits are an operand as they are.
template <DType kType, int kColumns>
FMHA_DEVICE decltype(auto) as_operand(const FragmentA<kType, kColumns>& weights) {
  if constexpr (kType == DType::kFloat32) {
    RegisterOperand<kType, kColumns> operand;
#pragma unroll
    for (int i = 0; i < operand.kSize; ++i) operand.x[tf32_register_of(i)] = ptx::to_bits(weights.x[i]);
    return operand;
  } else {
    return weights;
  }
}

// A K-major copy of a float32 tile, since wgmma transposes only 16-bit operands.
template <int kRows, int kDataColumns>
class TransposedTile {
  using Source = SharedTile<DType::kFloat32, kRows, kDataColumns>;
  static constexpr int kSlabs = ceil_div(Source::kColumns, Source::kSlabColumns);
  static_assert(kRows % 16 == 0 && Source::kSlabColumns == kWarpSize);

 public:
  // It has the source's shape, as the B of `start_mma`.
  FMHA_DEVICE auto view() const { return copy_.view().template rows<Source::kColumns>(0).transposed(); }

  // The warps take turns at pieces of 16 rows of a slab. One ldmatrix reads four rows, and gives each lane a
  // column of them, which is 16 bytes of the copy. No access has a bank conflict.
  template <int kWarps, class Tile>
  FMHA_DEVICE void write(const Tile& source, int warp) {
    static_assert(Tile::kHeight == kRows && Tile::kColumns == Source::kColumns);
    constexpr u32 kPiecesInSlab = kRows / 16;
    const int lane = ptx::lane();
    const int even = Source::offset(lane / 8 * 2, lane % 8 * 4),
              odd = Source::offset(lane / 8 * 2 + 1, lane % 8 * 4);
#pragma unroll 1
    for (u32 piece = warp; piece < kSlabs * kPiecesInSlab; piece += kWarps) {
      const char* from = source.bytes + piece * 16 * swizzle::kRowBytes;
      Vector<u32, 4> runs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::ldmatrix(runs[i].x, from + (i % 2 ? odd : even), i / 2 * swizzle::kPeriodBytes);
      const int to = copy_.offset(piece / kPiecesInSlab * kWarpSize + lane, piece % kPiecesInSlab * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) *reinterpret_cast<Vector<u32, 4>*>(copy_.bytes + (to ^ 16 * i)) = runs[i];
    }
  }

 private:
  SharedTile<DType::kFloat32, kSlabs * Source::kSlabColumns, kRows> copy_;
};

// For each of kWarps warps that transpose a pipeline's tiles. They count among its consumers, and are the
// producers of the copies' pipeline.
template <int kWarps, class Sources, class Copies>
FMHA_DEVICE void transpose_next(Sources& sources, Copies& copies, int warp) {
  auto& copy = copies.acquire();
  copy.template write<kWarps>(sources.wait(), warp);
  ptx::fence_async_proxy();
  copies.commit(), sources.release();
}

}  // namespace fmha
