// The atoms for FP8; see tile/atoms/float.h. Each widens its fragments to float16, which is exact, and
// multiplies those. So A and B may be of either FP8 type.
#pragma once

#include "tile/atoms/int8_float64.h"
#include "tile/widen.h"

namespace fmha {

// An E5M2 value is the high byte of a float16.
FMHA_DEVICE u32 to_float16_pair(u32 word, int which, E5m2) {
  return ptx::byte_perm(word, 0, which ? 0x3424 : 0x1404);
}

// Fragments are loaded as for int8. Both operands then have the same order along K, which is all that counts.
template <Atom kAtom, DType kType>
  requires((kAtom == Atom::kAmpere || kAtom == Atom::kTuring) && kType >= DType::kFloat8E4M3)
struct MmaAtom<kAtom, kType> {
  static constexpr int kK = 32;
  static constexpr bool kInterleaves = true;
  struct Operand {
    Vector<u32, 4> steps[2];
  };

  template <DType kStored, int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_a(StagedTile<kStored, kRows, kTransposed> tile) {
    return widened<kStored>(Bytes::load_a(tile), true);
  }
  template <DType kStored, int kRows, bool kTransposed>
  static FMHA_DEVICE Operand load_b(StagedTile<kStored, kRows, kTransposed> tile) {
    return widened<kStored>(Bytes::load_b(tile), false);
  }

  static FMHA_DEVICE void mma(float* acc, const Operand& a, const Operand& b) {
#pragma unroll
    for (int step = 0; step < 2; ++step)
      MmaAtom<kAtom, DType::kFloat16>::mma(acc, a.steps[step], b.steps[step]);
  }
  static FMHA_DEVICE float rearrange(float sum) { return sum; }

 private:
  using Bytes = MmaAtom<kAtom, DType::kInt8>;

  template <DType kStored>
  static FMHA_DEVICE Operand widened(Vector<u32, 4> words, bool is_a) {
    Operand wide;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i / 4, line = is_a ? i % 2 : i / 2 % 2, pair = is_a ? i / 2 % 2 : i % 2;
      const u32 word = words.x[is_a ? 2 * step + line : 2 * line + step];
      wide.steps[step].x[i % 4] = to_float16_pair(word, pair, Element<kStored>{});
    }
    return wide;
  }
};

// Pair i of a line's values along K, in float16.
template <DType kType, int kRows, bool kTransposed>
FMHA_DEVICE u32 read_widened_pair(StagedTile<kType, kRows, kTransposed> tile, int line, int i) {
  return to_float16_pair(read_word(tile, line, i / 2 * 4), i % 2, Element<kType>{});
}

template <DType kType>
  requires(kType >= DType::kFloat8E4M3)
struct MmaAtom<Atom::kVolta, kType> : MmaAtom<Atom::kVolta, DType::kFloat16> {
  static FMHA_DEVICE Operand<false> load_a(auto tile) { return read_line(tile, own_row()); }
  static FMHA_DEVICE Operand<false> load_b(auto tile) { return read_line(tile.transposed(), own_column()); }

 private:
  static FMHA_DEVICE Operand<false> read_line(auto tile, int line) {
    Operand<false> operand;
#pragma unroll
    for (int i = 0; i < kK / 2; ++i) operand.x[i] = read_widened_pair(tile, line, i);
    return operand;
  }
};

template <DType kType>
  requires(kType >= DType::kFloat8E4M3)
struct MmaAtom<Atom::kFma, kType> : MmaAtom<Atom::kFma, DType::kFloat16> {
  static FMHA_DEVICE Operand<2> load_a(auto tile) { return read_lines<2>(tile, fragment::row); }
  static FMHA_DEVICE Operand<4> load_b(auto tile) {
    return read_lines<4>(tile.transposed(), fragment::column);
  }

 private:
  template <int kLines>
  static FMHA_DEVICE Operand<kLines> read_lines(auto tile, auto line_of) {
    Operand<kLines> operand;
#pragma unroll
    for (int i = 0; i < kLines * kK; ++i) {
      const u32 pair = read_widened_pair(tile, line_of(ptx::lane(), i / kK), i % kK / 2);
      operand.x[i / kK][i % kK] = ptx::unpack<DType::kFloat16>(pair, i % 2);
    }
    return operand;
  }
};

}  // namespace fmha
