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
      for (int i = 0; i < kWords; i += 4) ptx::ldmatrix<true>(words_ + i, own, i * 8 * swizzle::kRowBytes);
    } else {
      const auto read = [&](int i) { return two_bytes(row(ptx::lane() % 4 * 2 + i), first_n_ + lane_n(0)); };
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = read(8 * i) | read(8 * i + 1) << 16;
    }
  }

  FMHA_DEVICE u32 two_bytes(int row, int output) const {
    return *reinterpret_cast<const u16*>(stage_.code(row, output));
  }

  // The lane's two of the 8 levels from `k` on.
  FMHA_DEVICE auto levels(int k, int half) const {
    if constexpr (kTiling.transposed) {
      const int row = floor_div(first_n_ + lane_n(half), kFormat.codes_in_byte());
      const u32 word = two_bytes(row, k + fragment::column(ptx::lane(), 0));
      if constexpr (kFormat.bits == 8) {
        return levels_.pair(word, 0, 1);
      } else {
        return ptx::byte_perm(levels_.entry(word, 0), levels_.entry(word, 1), half ? 0x7632 : 0x5410);
      }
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
    float scales[2], offsets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int lane_k = k | fragment::column(ptx::lane(), 0), n = first_n_ | lane_n(0);
      const int input = kTiling.transposed ? n | half : lane_k | i;
      const int output = kTiling.transposed ? lane_k : n, odd = kTiling.transposed ? i : half;
      const int row = kOneRow ? 0
                              : kLocalFormat.scale_row(kAligned ? 0 : origin_.input, input,
                                                       origin_.output + output + odd);
      scales[i] = stage_.scales(row, output).x[odd];
      if constexpr (kFormat.has_offsets) offsets[i] = stage_.offsets(row, output).x[odd];
    }
    return levels_.weights(levels(k, half), scales, offsets);
  }

  const QuantizedStage<kTiling>& stage_;
  WeightOrigin origin_;
  const Levels<kTiling>& levels_;
  int first_n_;
  u32 words_[kWords];
};

}  // namespace fmha
