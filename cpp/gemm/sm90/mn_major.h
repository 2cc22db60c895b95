// How 8-bit and TF32 tiles that are MN-major reach wgmma, which reads only K-major ones from shared memory.
//
// Both ways interleave each 16 lines, as tile/atoms/int8_float64.h does: line 2i is at i, and 2i + 1 at i
// + 8.
#pragma once

#include "tile/atoms/int8_float64.h"
#include "tile/shared.h"

namespace fmha {

// The A fragment of one MMA, for the 16 lines at the view's corner.
template <DType kType, int kRows>
FMHA_DEVICE Vector<u32, 4> load_fragment(StagedTile<kType, kRows, true> tile) {
  if constexpr (bytes_of(kType) == 1) {
    return MmaAtom<Atom::kAmpere, DType::kInt8>::load_a(tile);
  } else {
    // Half the lanes read their two k in the other order, which avoids bank conflicts.
    const int lane = ptx::lane(), swapped = lane / 8 % 2;
    const auto read = [&](int i) {
      return *reinterpret_cast<const Vector<u32, 2>*>(tile.cell(lane % 4 + 4 * (i ^ swapped), lane / 4 * 2));
    };
    const Vector<u32, 2> first = read(0), second = read(1);
    return {swapped ? second.x[0] : first.x[0], swapped ? second.x[1] : first.x[1],
            swapped ? first.x[0] : second.x[0], swapped ? first.x[1] : second.x[1]};
  }
}

// A warp makes one TMA box K-major. The box is a square, so that is done in place, by exchanging blocks
// across the diagonal.
template <DType kType>
class BoxTranspose {
  static constexpr int kSide = swizzle::slab_columns(bytes_of(kType)), kBlockSide = 32;
  static constexpr int kStep = fragment::mma_k(kType), kSteps = kBlockSide / kStep;
  static constexpr int kFragments = kBlockSide / fragment::kWarpRows * kSteps;

  using Tile = StagedTile<kType, kSide>;
  struct Block {
    Vector<u32, 4> fragments[kFragments];
  };

 public:
  static constexpr int kBytes = kSide * swizzle::kRowBytes;

  static FMHA_DEVICE void run(char* box) {
    // With a zero that the compiler cannot see, or it keeps more addresses than a helper has registers for.
    const Tile tile{box, 0, ptx::uniform(0)};
#pragma unroll
    for (int i = 0; i < kSide; i += kBlockSide) {
#pragma unroll
      for (int j = i; j < kSide; j += kBlockSide) {
        const Block block = read(tile, i, j), opposite = i == j ? block : read(tile, j, i);
        ptx::sync_warp();
        write(tile, i, j, block);
        if (i != j) write(tile, j, i, opposite);
      }
    }
  }

 private:
  static FMHA_DEVICE Block read(Tile tile, int mn, int k) {
    Block block;
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      block.fragments[i] = load_fragment(
          tile.transposed().from(k + i % kSteps * kStep, mn + i / kSteps * fragment::kWarpRows));
    return block;
  }

  static FMHA_DEVICE void write(Tile tile, int mn, int k, const Block& block) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto to = tile.from(mn + i / kSteps * fragment::kWarpRows, k + i % kSteps * kStep);
      ptx::stmatrix(to.cell(ptx::lane() % 16, ptx::lane() / 16 * (kStep / 2)), block.fragments[i].x);
    }
  }
};

}  // namespace fmha
