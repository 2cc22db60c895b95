// MMA atoms: the ways a warp can compute 16 x 16 x kK, all into the accumulator layout of base/fragment.h.
//
// `load_a` reads an A fragment from shared memory or from registers, `load_b` reads a B fragment from shared
// memory, and `mma` adds to 8 accumulators a lane. Before and after a series of MMAs the accumulators pass
// through `rearrange`, which is its own inverse. An atom with `load_b_for` picks B's layout to suit A's.
#pragma once

#include "ptx/mma.h"
#include "tile/registers.h"
#include "tile/staged.h"

namespace fmha {

template <Atom kAtom, DType kType>
struct MmaAtom;

// One ldmatrix.x4 of 16 rows x 32 bytes. The four matrices are numbered down first or across first.
template <bool kDownFirst, bool kTransposing, class Tile>
FMHA_DEVICE Vector<u32, 4> load_quarters(Tile tile) {
  const int lane = ptx::lane(), first = lane / 8 % 2, second = lane / 16;
  Vector<u32, 4> quarters;
  ptx::ldmatrix<kTransposing>(quarters.x,
                              tile.own(lane % 8 + 8 * (kDownFirst ? first : second),
                                       (kDownFirst ? second : first) * 16 / Tile::kValueBytes),
                              tile.distance);
  return quarters;
}

// A lane's fragment for the TF32 and float64 instructions with K = 8: k = t and t + 4 of two "lines", which
// are rows of A or columns of B. In an MN-major tile those two k must be stored in adjacent rows
// (Box::pairs_rows), which avoids bank conflicts.
template <bool kIsA, class T, DType kType, int kRows, bool kTransposed>
FMHA_DEVICE Vector<T, 4> read_quarters(StagedTile<kType, kRows, kTransposed> tile) {
  Vector<T, 4> quarters;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int line = fragment::row(ptx::lane(), kIsA ? i % 2 : i / 2), t = ptx::lane() % 4,
              second = kIsA ? i / 2 : i % 2;
    const char* own = kIsA == kTransposed ? tile.own(2 * t + second, line) : tile.own(line, t + 4 * second);
    if constexpr (sizeof(T) == sizeof(u32)) {
      quarters.x[i] = ptx::load_word(own, tile.distance);
    } else {
      quarters.x[i] = *reinterpret_cast<const T*>(own + tile.distance);
    }
  }
  return quarters;
}

// Ampere's m16n8k16, or two of Turing's m16n8k8, which take the same registers.
template <Atom kAtom, DType kType>
  requires((kAtom == Atom::kAmpere || kAtom == Atom::kTuring) && bytes_of(kType) == 2)
struct MmaAtom<kAtom, kType> {
  static constexpr int kK = 16;
  using Operand = Vector<u32, 4>;

  template <int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_a(StagedTile<kType, kRows, kTransposed> tile) {
    return load_quarters<!kTransposed, kTransposed>(tile);
  }
  template <int kColumns>
  static FMHA_DEVICE Operand load_a(const FragmentA<kType, kColumns>& registers, int first) {
    const u32* x = registers.x + first / 4;
    return {x[0], x[1], x[2], x[3]};
  }
  template <int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_b(StagedTile<kType, kRows, kTransposed> tile) {
    return load_quarters<!kTransposed, !kTransposed>(tile);
  }

  static FMHA_DEVICE void mma(float* acc, const Operand& a, const Operand& b) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kAtom == Atom::kAmpere) {
        ptx::mma_16x8x16<kType>(acc + 4 * i, a.x, b.x + 2 * i);
      } else {
        static_assert(kType == DType::kFloat16);
        ptx::mma_16x8x8_f16(acc, a.x + 2 * i, b.x + i);
        ptx::mma_16x8x8_f16(acc + 4, a.x + 2 * i, b.x + 2 + i);
      }
    }
  }
  static FMHA_DEVICE float rearrange(float sum) { return sum; }
};

// The instruction wants k = t and t + 4 from a lane, but an accumulator gives it columns 2t and 2t + 1. The
// order along K is free, so such an A fragment is "paired" with a B fragment that is permuted alike.
template <>
struct MmaAtom<Atom::kTf32, DType::kFloat32> {
  static constexpr int kK = 8;
  template <bool kPaired>
  struct Operand {
    u32 x[4];
  };

  template <int kRows>
  static FMHA_DEVICE Operand<false> load_a(StagedTile<DType::kFloat32, kRows> tile) {
    return rounded(load_quarters<true, false>(tile));
  }
  template <int kRows>
  static FMHA_DEVICE Operand<false> load_a(StagedTile<DType::kFloat32, kRows, true> tile) {
    return rounded(read_quarters<true, u32>(tile));
  }
  template <int kColumns>
  static FMHA_DEVICE Operand<true> load_a(const FragmentA<DType::kFloat32, kColumns>& registers, int first) {
    const float* x = registers.x + first / 2;
    return {ptx::round_to_tf32(x[0]), ptx::round_to_tf32(x[2]), ptx::round_to_tf32(x[1]),
            ptx::round_to_tf32(x[3])};
  }
  template <int kRows>
  static FMHA_DEVICE Operand<false> load_b(StagedTile<DType::kFloat32, kRows, true> tile) {
    return rounded(load_quarters<false, false>(tile));
  }
  template <int kRows>
  static FMHA_DEVICE Operand<true> load_b(StagedTile<DType::kFloat32, kRows> tile) {
    Operand<true> b;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* cell = tile.from(0, i / 2 * 8).cell(ptx::lane() % 4 * 2 + i % 2, ptx::lane() / 4);
      b.x[i] = ptx::round_to_tf32(*reinterpret_cast<const float*>(cell));
    }
    return b;
  }
  template <int kRows>
  static FMHA_DEVICE Operand<false> load_b_for(Operand<false>, StagedTile<DType::kFloat32, kRows> tile) {
    return rounded(read_quarters<false, u32>(tile));
  }

  template <bool kPaired>
  static FMHA_DEVICE void mma(float* acc, const Operand<kPaired>& a, const Operand<kPaired>& b) {
    ptx::mma_16x8x8_tf32(acc, a.x, b.x);
    ptx::mma_16x8x8_tf32(acc + 4, a.x, b.x + 2);
  }
  static FMHA_DEVICE float rearrange(float sum) { return sum; }

 private:
  static FMHA_DEVICE Operand<false> rounded(Vector<u32, 4> bits) {
    Operand<false> operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) operand.x[i] = ptx::round_to_tf32(ptx::from_bits(bits.x[i]));
    return operand;
  }
};

// Volta's m8n8k4 is four independent 8 x 8 MMAs, here the quarters of a 16 x 16 one. Rows and columns are
// assigned so that the accumulators land in the usual layout, but for a swap of bits 0 and 2 of the lane.
template <>
struct MmaAtom<Atom::kVolta, DType::kFloat16> {
  static constexpr int kK = 16;
  template <bool kRowMajorB>
  struct Operand {
    u32 x[8];
  };

  template <int kRows>
  static FMHA_DEVICE Operand<false> load_a(StagedTile<DType::kFloat16, kRows> tile) {
    return read_row(tile, own_row());
  }
  template <int kRows>
  static FMHA_DEVICE Operand<false> load_a(StagedTile<DType::kFloat16, kRows, true> tile) {
    Operand<false> a;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a.x[i] = tile.read(own_row(), 2 * i) | u32(tile.read(own_row(), 2 * i + 1)) << 16;
    return a;
  }
  template <int kColumns>
  static FMHA_DEVICE Operand<false> load_a(const FragmentA<DType::kFloat16, kColumns>& registers, int first) {
    Operand<false> a;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32* halves = registers.x + first / 4 + i / 4 * 2;
      const int holder = own_row() % 8 * 4 + i % 4;
      const u32 upper = ptx::shuffle(halves[0], holder), lower = ptx::shuffle(halves[1], holder);
      a.x[i] = own_row() < 8 ? upper : lower;
    }
    return a;
  }
  template <int kRows>
  static FMHA_DEVICE Operand<false> load_b(StagedTile<DType::kFloat16, kRows, true> tile) {
    return read_row(tile, own_column());
  }
  template <int kRows>
  static FMHA_DEVICE Operand<true> load_b(StagedTile<DType::kFloat16, kRows> tile) {
    Operand<true> b;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const char* cell =
          tile.from(i / 4 * 8, 0).cell(i / 2 % 2 * 4 + ptx::lane() % 4, 2 * bit(2) + i % 2 * 4 + 8 * bit(4));
      b.x[i] = *reinterpret_cast<const u32*>(cell);
    }
    return b;
  }

  template <bool kRowMajorB>
  static FMHA_DEVICE void mma(float* acc, const Operand<false>& a, const Operand<kRowMajorB>& b) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) ptx::mma_8x8x4_f16<kRowMajorB>(acc, a.x + i, b.x + i);
  }
  static FMHA_DEVICE float rearrange(float sum) {
    return ptx::shuffle(sum, (ptx::lane() & ~5) + bit(2) + 4 * bit(0));
  }

 protected:
  static FMHA_DEVICE int bit(int which) { return ptx::lane() >> which & 1; }
  static FMHA_DEVICE int own_row() { return bit(0) + 2 * bit(3) + 4 * bit(4) + 8 * bit(1); }
  static FMHA_DEVICE int own_column() { return bit(0) + 2 * bit(2) + 4 * bit(1) + 8 * bit(4); }

 private:
  template <class Tile>
  static FMHA_DEVICE Operand<false> read_row(Tile tile, int row) {
    const auto a = *reinterpret_cast<const Vector<u32, 4>*>(tile.cell(row, 0));
    const auto b = *reinterpret_cast<const Vector<u32, 4>*>(tile.from(0, 8).cell(row, 0));
    return {a.x[0], a.x[1], a.x[2], a.x[3], b.x[0], b.x[1], b.x[2], b.x[3]};
  }
};

// No tensor cores: each lane computes its own 2 rows x 4 columns in float32.
template <DType kType>
  requires(kType <= DType::kFloat32)
struct MmaAtom<Atom::kFma, kType> {
  static constexpr int kK = 8;
  template <int kLines>
  struct Operand {
    float x[kLines][kK];
  };

  template <int kRows>
  static FMHA_DEVICE Operand<2> load_a(StagedTile<kType, kRows> tile) {
    Operand<2> a;
#pragma unroll
    for (int half = 0; half < 2; ++half) read_row(a.x[half], tile.from(8 * half, 0), ptx::lane() / 4);
    return a;
  }
  template <int kRows>
  static FMHA_DEVICE Operand<2> load_a(StagedTile<kType, kRows, true> tile) {
    Operand<2> a;
#pragma unroll
    for (int i = 0; i < 2 * kK; ++i)
      read_floats<kType, 1>(&a.x[i % 2][i / 2], tile.cell(i / 2, fragment::row(ptx::lane(), i % 2)));
    return a;
  }
  template <int kColumns>
  static FMHA_DEVICE Operand<2> load_a(const FragmentA<kType, kColumns>& registers, int first) {
    Operand<2> a;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int k = 0; k < kK; k += 2) {
        const int holder = ptx::lane() / 4 * 4 + k / 2, element = fragment::element(half, first / 4);
        if constexpr (kType == DType::kFloat32) {
          a.x[half][k] = ptx::shuffle(registers.x[element], holder);
          a.x[half][k + 1] = ptx::shuffle(registers.x[element + 1], holder);
        } else {
          const u32 pair = ptx::shuffle(registers.x[element / 2], holder);
          a.x[half][k] = ptx::unpack<kType>(pair, 0), a.x[half][k + 1] = ptx::unpack<kType>(pair, 1);
        }
      }
    }
    return a;
  }
  template <int kRows>
  static FMHA_DEVICE Operand<4> load_b(StagedTile<kType, kRows, true> tile) {
    Operand<4> b;
#pragma unroll
    for (int slot = 0; slot < 4; ++slot)
      read_row(b.x[slot], tile.from(slot / 2 * 8, 0), fragment::column(ptx::lane(), slot % 2));
    return b;
  }
  template <int kRows>
  static FMHA_DEVICE Operand<4> load_b(StagedTile<kType, kRows> tile) {
    Operand<4> b;
#pragma unroll
    for (int slot = 0; slot < 4; slot += 2) {
#pragma unroll
      for (int k = 0; k < kK; ++k) {
        float pair[2];
        read_floats<kType, 2>(pair, tile.from(0, 4 * slot).cell(k, fragment::column(ptx::lane(), 0)));
        b.x[slot][k] = pair[0], b.x[slot + 1][k] = pair[1];
      }
    }
    return b;
  }

  // Summing each 8 terms separately keeps the error of a long sum near that of a blocked GEMM.
  static FMHA_DEVICE void mma(float* acc, const Operand<2>& a, const Operand<4>& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float *row = a.x[fragment::half_of(i)], *column = b.x[fragment::slot_of(i)];
      float sum = row[0] * column[0];
#pragma unroll
      for (int k = 1; k < kK; ++k) sum = fmaf(row[k], column[k], sum);
      acc[i] += sum;
    }
  }
  static FMHA_DEVICE float rearrange(float sum) { return sum; }

 private:
  template <class Tile>
  static FMHA_DEVICE void read_row(float* to, Tile tile, int row) {
    constexpr int kRun = 16 / bytes_of(kType);
#pragma unroll
    for (int i = 0; i < kK; i += kRun) read_floats<kType, kRun>(to + i, tile.from(0, i).cell(row, 0));
  }
};

}  // namespace fmha
