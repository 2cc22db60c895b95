// Decodes a slot's codes, in registers, into the left operand of a product: 16 results for each warp.
//
// The order of the results is free, so a lane's two rows stand for two adjacent ones. Its codes then lie side
// by side in the weight as it is stored, and need no packing ahead of time.
#pragma once

#include "gemm/codecs/levels.h"
#include "gemm/codecs/stage.h"
#include "tile/staged.h"

namespace fmha {

// Which of its warp's 16 results a lane has in a half.
FMHA_DEVICE int own_result(int half) { return ptx::lane() / 4 * 2 + half; }

template <GemmTiling kTiling>
class Decoder {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr int kWordDepth = 8 * kFormat.codes_in_byte(), kWords = kTiling.depth / kWordDepth;

 public:
  // `first_result` counts from the block's.
  FMHA_DEVICE Decoder(const Slot<kTiling>& slot, WeightCorner corner, const Levels<kTiling>& levels,
                      int first_result)
      : slot_(slot), corner_(corner), levels_(levels), first_result_(first_result) {
    if constexpr (!kTiling.transposed) read_words();
  }

  // kDepth columns, from `first` on.
  template <int kDepth>
  FMHA_DEVICE void decode(FragmentA<kType, kDepth>& to, int first) const {
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) to.x[i] = weights(first + i / 2 * 8, i % 2);
  }

 private:
  // A word has the lane's two outputs in two rows of bytes: the rows that hold its share of kWordDepth
  // inputs.
  FMHA_DEVICE void read_words() {
    const auto row = [](int i) { return kFormat.bits == 8 ? i : (i & ~7) + i % 8 / 2 + i % 2 * 4; };
    if constexpr (ptx::kInstructionSet >= 75) {
      const char* own = slot_.code(row(ptx::lane()), first_result_);
#pragma unroll
      for (int i = 0; i < kWords; i += 4) ptx::ldmatrix<true>(words_ + i, own, i * 8 * swizzle::kRowBytes);
    } else {
      const auto read = [&](int i) {
        return two_bytes(row(ptx::lane() % 4 * 2 + i), first_result_ + own_result(0));
      };
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = read(8 * i) | read(8 * i + 1) << 16;
    }
  }

  FMHA_DEVICE u32 two_bytes(int row, int output) const {
    return *reinterpret_cast<const u16*>(slot_.code(row, output));
  }

  // The lane's two of the 8 levels from `depth` on.
  FMHA_DEVICE auto levels(int depth, int half) const {
    if constexpr (kTiling.transposed) {
      const int row = floor_div(first_result_ + own_result(half), kFormat.codes_in_byte());
      const u32 word = two_bytes(row, depth + fragment::column(ptx::lane(), 0));
      if constexpr (kFormat.bits == 8) {
        return levels_.pair(word, 0, 1);
      } else {
        return ptx::byte_perm(levels_.entry(word, 0), levels_.entry(word, 1), half ? 0x7632 : 0x5410);
      }
    } else if constexpr (kFormat.bits == 8) {
      return levels_.pair(words_[depth / kWordDepth], half, 2 + half);
    } else {
      return levels_.entry(words_[depth / kWordDepth], depth / 8 % 2 * 2 + half);
    }
  }

  // This names a scale for every value. Where values share one, the compiler sees it and does the work once.
  FMHA_DEVICE u32 weights(int depth, int half) const {
    // nvcc calls a member at run time only on a local copy.
    constexpr WeightFormat kLocalFormat = kFormat;
    constexpr bool kOneRow = kTiling.scale_box().rows == 1,
                   kAligned = kTiling.inputs() % kFormat.block_size == 0;
    float scales[2], offsets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int along = depth | fragment::column(ptx::lane(), 0), result = first_result_ | own_result(0);
      const int input = kTiling.transposed ? result | half : along | i;
      const int output = kTiling.transposed ? along : result, odd = kTiling.transposed ? i : half;
      const int row = kOneRow ? 0
                              : kLocalFormat.scale_row(kAligned ? 0 : corner_.input, input,
                                                       corner_.output + output + odd);
      scales[i] = slot_.scales(row, output).x[odd];
      if constexpr (kFormat.has_offsets) offsets[i] = slot_.offsets(row, output).x[odd];
    }
    return levels_.weights(levels(depth, half), scales, offsets);
  }

  const Slot<kTiling>& slot_;
  WeightCorner corner_;
  const Levels<kTiling>& levels_;
  int first_result_;
  u32 words_[kWords];
};

}  // namespace fmha
