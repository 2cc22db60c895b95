// The atoms for int8 and float64; see tile/atoms/float.h. Their K is 8 "words", each a float64 or four int8.
#pragma once

#include "tile/atoms/float.h"

namespace fmha {

// Tensor cores want a word's four bytes to be adjacent along K. From an MN-major tile, a transposing ldmatrix
// gives a lane two adjacent lines instead of two that are 8 apart, so the accumulators are interleaved too.
template <Atom kAtom>
  requires(kAtom == Atom::kAmpere || kAtom == Atom::kTuring)
struct MmaAtom<kAtom, DType::kInt8> {
  static constexpr int kK = 32;
  static constexpr bool kInterleaves = true;
  using Operand = Vector<u32, 4>;

  // These load bytes of any type.
  template <DType kType, int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_a(StagedTile<kType, kRows, kTransposed> tile) {
    return kTransposed ? load_transposed(tile, true) : load_quarters<true, false>(tile);
  }
  template <DType kType, int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_b(StagedTile<kType, kRows, kTransposed> tile) {
    return kTransposed ? load_quarters<false, false>(tile) : load_transposed(tile, false);
  }

  static FMHA_DEVICE void mma(int* acc, const Operand& a, const Operand& b) {
    ptx::mma_16x8x32_i8(acc, a.x, b.x);
    ptx::mma_16x8x32_i8(acc + 4, a.x, b.x + 2);
  }
  static FMHA_DEVICE int rearrange(int sum) { return sum; }

 private:
  // A lane's four k come from two matrices, two from each. Half the lanes get them in the other order, so
  // that a matrix's rows fall in different banks.
  template <class Tile>
  static FMHA_DEVICE Operand load_transposed(Tile tile, bool is_a) {
    const int lane = ptx::lane(), taker = lane % 8 / 2, second = lane / 8 % 2 ^ taker / 2;
    u32 pairs[4];
    ptx::ldmatrix<true>(pairs, tile.own(lane / 16 * 16 + 4 * taker + 2 * second + lane % 2, 0),
                        tile.distance);
    Operand words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = is_a ? i % 2 : i / 2, half = is_a ? i / 2 : i % 2;
      words.x[i] =
          ptx::byte_perm(pairs[2 * half], pairs[2 * half + 1], (lane & 2 ? 0x2064 : 0x6420) + line * 0x1111);
    }
    return words;
  }
};

template <>
struct MmaAtom<Atom::kAmpere, DType::kFloat64> {
  static constexpr int kK = 8;
  using Operand = Vector<double, 4>;

  template <class Tile>
  static FMHA_DEVICE Operand load_a(Tile tile) {
    return read_quarters<true, double>(tile);
  }
  template <class Tile>
  static FMHA_DEVICE Operand load_b(Tile tile) {
    return read_quarters<false, double>(tile);
  }

  static FMHA_DEVICE void mma(double* acc, const Operand& a, const Operand& b) {
    ptx::mma_16x8x8_f64(acc, a.x, b.x);
    ptx::mma_16x8x8_f64(acc + 4, a.x, b.x + 2);
  }
  static FMHA_DEVICE double rearrange(double sum) { return sum; }
};

template <DType kType, int kRows, bool kTransposed>
FMHA_DEVICE auto read_word(StagedTile<kType, kRows, kTransposed> tile, int line, int k) {
  if constexpr (kType == DType::kFloat64) {
    return tile.read(line, k);
  } else if constexpr (kTransposed) {
    const auto byte = [&](int i) { return u32(tile.template read<unsigned char>(line, k + i)) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
  } else {
    return tile.template read<u32>(line, k);
  }
}

// No tensor cores. An operand stays in shared memory, and the compiler merges the reads of one word.
template <Atom kAtom, DType kType>
  requires((kAtom == Atom::kFma || kAtom == Atom::kDp4a) &&
           (kType == DType::kFloat64 || kType == DType::kInt8))
struct MmaAtom<kAtom, kType> {
  static constexpr int kK = kType == DType::kInt8 ? 32 : 8;

  static FMHA_DEVICE auto load_a(auto tile) { return tile; }
  static FMHA_DEVICE auto load_b(auto tile) { return tile.transposed(); }

  static FMHA_DEVICE void mma(AccumOf<kType>* acc, auto a, auto b) {
#pragma unroll
    for (int k = 0; k < kK; k += kK / 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto x = read_word(a, fragment::row(ptx::lane(), fragment::half_of(i)), k),
                   y = read_word(b, fragment::column(ptx::lane(), fragment::slot_of(i)), k);
        if constexpr (kType == DType::kInt8) {
          acc[i] = ptx::dp4a(acc[i], x, y);
        } else {
          acc[i] += x * y;
        }
      }
    }
  }
  static FMHA_DEVICE auto rearrange(AccumOf<kType> sum) { return sum; }
};

}  // namespace fmha
