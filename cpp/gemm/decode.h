// Decodes a slot's codes, in registers, into the left operand of a product: 16 results for each warp.
//
// The order of the results is free, so a lane's two rows stand for two adjacent ones. Its codes then lie side
// by side in the weight as it is stored, and need no packing ahead of time.
#pragma once

#include "gemm/levels.h"
#include "gemm/slot.h"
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
  FMHA_DEVICE void decode(Packed<kType, kDepth>& to, int first) const {
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const int depth = first + i / 2 * 8, half = i % 2;
      to.x[i] =
          scaled(kTiling.transposed ? levels_across(depth, half) : levels_down(depth, half), depth, half);
    }
  }

 private:
  // A word has the lane's two outputs in two rows of bytes: the rows that hold its share of kWordDepth
  // inputs.
  FMHA_DEVICE void read_words() {
    const auto row = [](int i) { return kFormat.bits == 8 ? i : (i & ~7) + i % 8 / 2 + i % 2 * 4; };
    if constexpr (ptx::kInstructionSet >= 75) {
      const char* own = slot_.code(row(ptx::lane()), first_result_);
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        ptx::load_matrices<true>(words_ + i, own, i * 8 * swizzle::kRowBytes);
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

  // The lane's two of the 8 levels from `depth` on, where the depth runs down the weight...
  FMHA_DEVICE u32 levels_down(int depth, int half) const {
    const u32 word = words_[depth / kWordDepth];
    return kFormat.bits == 8 ? levels_.pair(word, half, 2 + half)
                             : levels_.entry(word, depth / 8 % 2 * 2 + half);
  }

  // ...and where it runs across.
  FMHA_DEVICE u32 levels_across(int depth, int half) const {
    const int row = floor_div(first_result_ + own_result(half), kFormat.codes_in_byte());
    const u32 word = two_bytes(row, depth + fragment::column(ptx::lane(), 0));
    if constexpr (kFormat.bits == 8) return levels_.pair(word, 0, 1);
    return ptx::pick_bytes(levels_.entry(word, 0), levels_.entry(word, 1), half ? 0x7632 : 0x5410);
  }

  // This names a scale for every value. Where values share one, the compiler sees it and does the work once.
  FMHA_DEVICE u32 scaled(u32 levels, int depth, int half) const {
    constexpr WeightFormat kOwnFormat =
        kFormat;  // nvcc lets no member be called at run time on the original.
    float factors[2], middles[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int along = depth | fragment::column(ptx::lane(), 0), result = first_result_ | own_result(0);
      const int input = kTiling.transposed ? result | half : along | i;
      const int output = kTiling.transposed ? along : result, odd = kTiling.transposed ? i : half;
      constexpr bool kOneRow = kTiling.scale_box().rows == 1,
                     kAligned = kTiling.inputs() % kFormat.block_size == 0;
      const int row =
          kOneRow ? 0
                  : kOwnFormat.scale_row(kAligned ? 0 : corner_.input, input, corner_.output + output + odd);
      const float scale = slot_.scales(row, output).x[odd];
      factors[i] = scale * levels_.unit();
      if constexpr (kFormat.has_offsets)
        middles[i] = fmaf(scale, levels_.kMiddle, slot_.offsets(row, output).x[odd]);
    }
    return ptx::multiply_add<kType>(levels, ptx::pack<kType>(factors[0], factors[1]),
                                    kFormat.has_offsets ? ptx::pack<kType>(middles[0], middles[1]) : 0);
  }

  const Slot<kTiling>& slot_;
  WeightCorner corner_;
  const Levels<kTiling>& levels_;
  int first_result_;
  u32 words_[kWords];
};

}  // namespace fmha
