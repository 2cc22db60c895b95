// Dequantizes a stage's codes, in registers, into an MMA's A fragment: 16 values of N for each warp.
//
// The order along N is free, so a lane's two fragment rows stand for adjacent values of N. Its codes are then
// adjacent in the stored weight, which needs no repacking.
#pragma once

#include "gemm/codecs/levels.h"
#include "gemm/codecs/stage.h"
#include "tile/staged.h"

namespace fmha {

// Which of its warp's 16 values of N a lane holds in that half of the fragment.
FMHA_DEVICE int lane_n(int half) { return ptx::lane() / 4 * 2 + half; }

template <QuantizedTiling kTiling>
class Decoder {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr int kWordK = 8 * kFormat.codes_in_byte(), kWords = kTiling.k / kWordK;
  static constexpr int kOutputs = kTiling.outputs();

 public:
  // `first_n` is relative to the tile.
  FMHA_DEVICE Decoder(const QuantizedStage<kTiling>& stage, WeightOrigin origin,
                      const Levels<kTiling>& levels, int first_n)
      : stage_(stage), origin_(origin), levels_(levels), first_n_(first_n) {
    if constexpr (!kTiling.transposed) read_words();
  }

  // Decodes K from `first` to `first + kK`.
  template <int kK>
  FMHA_DEVICE void decode(FragmentA<kType, kK>& to, int first) const {
#pragma unroll
    for (int i = 0; i < kK / 4; ++i) to.x[i] = weights(first + i / 2 * 8, i % 2);
  }

 private:
  // A word holds the lane's two outputs in two rows of bytes, those with its share of kWordK inputs.
  FMHA_DEVICE void read_words() {
    const auto row = [](int i) { return kFormat.bits == 8 ? i : (i & ~7) + i % 8 / 2 + i % 2 * 4; };
    if constexpr (ptx::kInstructionSet >= 75) {
      const char* own = stage_.code(row(ptx::lane()), first_n_);
#pragma unroll
      for (int i = 0; i < kWords; i += 4) ptx::ldmatrix<true>(words_ + i, own, i * 8 * kOutputs);
    } else {
      const auto read = [&](int i) { return two_bytes(row(ptx::lane() % 4 * 2 + i), first_n_, lane_n(0)); };
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = read(8 * i) | read(8 * i + 1) << 16;
    }
  }

  // The swizzle moves only whole pieces of 16 bytes, and so the compiler has fewer addresses to keep.
  FMHA_DEVICE u32 two_bytes(int row, int first, int offset) const {
    return *reinterpret_cast<const u16*>(stage_.code(row, first & ~15) + (first & 15) + offset);
  }

  // The lane's two of the 8 levels from `k` on.
  FMHA_DEVICE auto levels(int k, int half) const {
    const int lane_k = fragment::column(ptx::lane(), 0);
    if constexpr (kTiling.transposed && kFormat.bits == 8) {
      // The warp's even rows would share banks, so its upper lanes read their odd row first.
      const int upper = ptx::lane() / 16;
      const auto read = [&](int i) { return two_bytes(first_n_ + lane_n(i ^ upper), k, lane_k); };
      return levels_.pair(ptx::byte_perm(read(0), read(1), upper ? 0x1054 : 0x5410), 2 * half, 2 * half + 1);
    } else if constexpr (kTiling.transposed) {
      const u32 word = two_bytes(floor_div(first_n_ + lane_n(0), 2), k, lane_k);
      return ptx::byte_perm(levels_.entry(word, 0), levels_.entry(word, 1), half ? 0x7632 : 0x5410);
    } else if constexpr (kFormat.bits == 8) {
      return levels_.pair(words_[k / kWordK], half, 2 + half);
    } else {
      return levels_.entry(words_[k / kWordK], k / 8 % 2 * 2 + half);
    }
  }

  // Reads a scale for every value. Where values share one, the compiler merges the loads.
  FMHA_DEVICE u32 weights(int k, int half) const {
    // nvcc calls a member function at run time only on a local copy.
    constexpr WeightFormat kLocalFormat = kFormat;
    constexpr bool kOneRow = kTiling.scale_box().rows == 1,
                   kAligned = kTiling.inputs() % kFormat.block_size == 0;
    Affine affines[2];
    int which[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int lane_k = k | fragment::column(ptx::lane(), 0), n = first_n_ | lane_n(0);
      const int input = kTiling.transposed ? n | half : lane_k | i;
      const int output = kTiling.transposed ? lane_k : n;
      which[i] = kTiling.transposed ? i : half;
      const int row = kOneRow ? 0
                              : kLocalFormat.scale_row(kAligned ? 0 : origin_.input, input,
                                                       origin_.output + output + which[i]);
      affines[i] = stage_.affine(row, output);
    }
    return levels_.weights(levels(k, half), affines, which);
  }

  const QuantizedStage<kTiling>& stage_;
  WeightOrigin origin_;
  const Levels<kTiling>& levels_;
  int first_n_;
  u32 words_[kWords];
};

}  // namespace fmha
