// Dequantizes a stage's codes, in registers, into an MMA's A fragment: 16 values of N for each warp.
//
// The order along N is free, so a lane's two fragment rows stand for adjacent values of N. Its codes are then
// adjacent in the stored weight, which needs no repacking.
#pragma once

#include "gemm/codecs/scaling.h"
#include "gemm/codecs/stage.h"
#include "tile/staged.h"

namespace fmha {

// Which of its warp's 16 values of N a lane holds in that half of the fragment.
FMHA_DEVICE int lane_n(int half) { return ptx::lane() / 4 * 2 + half; }

// Where a lane reads in every stage's codes. `first_n` is its warp's, relative to the tile.
template <QuantizedTiling kTiling>
struct LanePlace {
  int first_n;
  u32 offsets[2];  // Of its first bytes in two rows.

  FMHA_DEVICE explicit LanePlace(int first_n) : first_n(first_n) {
    constexpr int kOutputs = kTiling.outputs(), kBits = kTiling.format.bits;
    const int lane = ptx::lane();
    const auto stored_row = [](int i) { return kBits == 8 ? i : (i & ~7) + i % 8 / 2 + i % 2 * 4; };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = stored_row(lane), output = first_n;  // For ldmatrix.
      if constexpr (kTiling.transposed) {
        // At 8 bits the warp's even rows would share banks, so its upper lanes read their odd row first.
        row = kBits == 8 ? first_n + lane_n(i ^ lane / 16) : floor_div(first_n + lane_n(0), 2);
        output = fragment::column(lane, 0);
      } else if constexpr (ptx::kInstructionSet < 75) {
        row = stored_row(lane % 4 * 2 + i), output = first_n + lane_n(0);
      }
      // The shuffle hides the formula, which ptxas would otherwise repeat in the main loop.
      offsets[i] = row * kOutputs + swizzle::in_row<kOutputs>(row, output);
      if (i == 0 || (kTiling.transposed && kBits == 8)) offsets[i] = ptx::shuffle(offsets[i], lane);
    }
  }
};

// An FP8 code can be NaN, which int8 lacks. For each of a lane's two outputs, this is the OR of its weights
// as they were in float16. Around 1,536 they all lack a bit that NaN has.
struct NanMarks {
  u32 bits[2] = {};

  FMHA_DEVICE bool found(int half) const { return bits[half] & 0x10001000; }
};

template <QuantizedTiling kTiling>
class Decoder {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.decoded_dtype();
  static constexpr int kWordK = 8 * kFormat.codes_in_byte(), kWords = kTiling.k / kWordK;
  static constexpr int kOutputs = kTiling.outputs(), kWarpK = 2 * kWarpSize;
  // In the transpose, scales change with every K. If a warp's rows have the same 16-bit ones, its lanes each
  // prepare a pair of them, and pass them round: shuffles, unlike loads, leave shared memory's banks to
  // wgmma.
  static constexpr bool kSharesScales = kTiling.transposed && !kTiling.scales_in_float32() &&
                                        kFormat.skew == 0 &&
                                        kFormat.scale_granularity() >= fragment::kWarpRows;
  // Otherwise the four lanes of a quad have the same scales, and with small blocks each prepares one of four.
  static constexpr bool kQuadsShare = !kTiling.transposed && !kTiling.scales_in_float32() &&
                                      kFormat.is_integer() && kFormat.skew == 0 && kFormat.block_size <= 64 &&
                                      kTiling.k % (4 * kFormat.block_size) == 0;
  static constexpr int kShareK = kQuadsShare ? 4 * kFormat.block_size : kWarpK;
  using Scale = Scaling<kTiling>;
  using Factors = typename Scale::Factors;

 public:
  FMHA_DEVICE Decoder(const QuantizedStage<kTiling>& stage, WeightOrigin origin,
                      const Levels<kTiling>& levels, LanePlace<kTiling> place)
      : stage_(stage), origin_(origin), levels_(levels), place_(place) {
    if constexpr (!kTiling.transposed) read_words();
    if constexpr (kSharesScales) {
#pragma unroll
      for (int i = 0; i < kTiling.k / kWarpK; ++i)
        shares_[i] = factors(scale_row(place.first_n, 0), i * kWarpK + 2 * ptx::lane());
    } else if constexpr (kQuadsShare) {
#pragma unroll
      for (int i = 0; i < kTiling.k / kShareK; ++i)
        shares_[i] = factors(4 * i + ptx::lane() % 4, place.first_n | lane_n(0));
    }
  }

  // Decodes K from `first` to `first + kK`.
  template <int kK>
  FMHA_DEVICE void decode(FragmentA<kType, kK>& to, int first) const {
    Factors block;
#pragma unroll
    for (int i = 0; i < kK / 4; i += 2) {
      const int k = first + i * 4;
      if constexpr (kSharesScales) {
        const Factors own = shares_[k / kWarpK].of_lane(k % kWarpK / 2 + ptx::lane() % 4);
        to.x[i] = Scale::weights(levels(k, 0), own), to.x[i + 1] = Scale::weights(levels(k, 1), own);
      } else if constexpr (kQuadsShare) {
        if (i == 0 || k % kFormat.block_size == 0)
          block = shares_[k / kShareK].of_lane((ptx::lane() & ~3) + k / kFormat.block_size % 4);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          to.x[i + half] = Scale::weights(levels(k, half), Scale::picked(block, half, block, half));
      } else {
        to.x[i] = weights(k, 0), to.x[i + 1] = weights(k, 1);
      }
    }
  }

  // The same for 8-bit MMAs. A register has what two of the 16-bit fragment would, so of each 16 inputs a
  // lane holds two pairs that are 8 apart. x was stored to match.
  template <int kK>
  FMHA_DEVICE NanMarks decode(RegisterOperand<kTiling.mma_dtype, kK>& to, int first) const
    requires(kTiling.is_8bit())
  {
    NanMarks marks;
    FragmentA<kType, kK> pairs;
    if constexpr (kTiling.rounds_weights()) decode(pairs, first);
#pragma unroll
    for (int i = 0; i < to.kSize; ++i) {
      const int run = i / 2, half = i % 2;
      if constexpr (kTiling.rounds_weights()) {
        const u32 low = pairs.x[4 * run + half], high = pairs.x[4 * run + 2 + half];
        to.x[i] = ptx::byte_perm(low, high, 0x6420);
        if constexpr (kFormat.codec == Codec::kFp8) marks.bits[half] |= low | high;
      } else {
        const u32* words = words_ + first / kWordK + 2 * run;
        to.x[i] = ptx::byte_perm(words[0], words[1], half ? 0x7531 : 0x6420);
        if constexpr (kFormat.is_integer()) to.x[i] ^= 0x80808080;
      }
    }
    return marks;
  }

  // Of the lane's two outputs, if the stage lies in one block.
  FMHA_DEVICE FloatPair scales() const { return stage_.affine(0, place_.first_n | lane_n(0)).scales; }

 private:
  // A word holds the lane's two outputs in two rows of bytes, those with its share of kWordK inputs.
  FMHA_DEVICE void read_words() {
    if constexpr (ptx::kInstructionSet >= 75) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        ptx::ldmatrix<true>(words_ + i, stage_.codes() + place_.offsets[0], i * 8 * kOutputs);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = two_bytes(0, 8 * i, 0) | two_bytes(1, 8 * i, 0) << 16;
    }
  }

  // From one of the lane's two places, so many rows down and outputs to the right: multiples of 8.
  FMHA_DEVICE u32 two_bytes(int which, int rows, int outputs) const {
    const char* piece = stage_.codes() + (place_.offsets[which] ^ (outputs & ~15));
    return *reinterpret_cast<const u16*>(piece + rows * kOutputs + (outputs & 15));
  }

  // The lane's two of the 8 levels from `k` on.
  FMHA_DEVICE auto levels(int k, int half) const {
    if constexpr (kTiling.transposed && kFormat.bits == 8) {
      const u32 word =
          ptx::byte_perm(two_bytes(0, 0, k), two_bytes(1, 0, k), ptx::lane() / 16 ? 0x1054 : 0x5410);
      return levels_.of_bytes(word, 2 * half, 2 * half + 1);
    } else if constexpr (kTiling.transposed) {
      return levels_.of_nibbles(two_bytes(0, 0, k), half);
    } else if constexpr (kFormat.bits == 8) {
      return levels_.of_bytes(words_[k / kWordK], half, 2 + half);
    } else {
      return levels_.of_byte(words_[k / kWordK], k / 8 % 2 * 2 + half);
    }
  }

  // Of the stage.
  FMHA_DEVICE int scale_row(int input, int output) const {
    // nvcc calls a member function at run time only on a local copy.
    constexpr WeightFormat kLocalFormat = kFormat;
    constexpr bool kOneRow = kTiling.scale_box().rows == 1,
                   kAligned = kTiling.inputs() % kFormat.block_size == 0;
    return kOneRow ? 0 : kLocalFormat.scale_row(kAligned ? 0 : origin_.input, input, origin_.output + output);
  }

  FMHA_DEVICE Factors factors(int row, int output) const {
    return Scale::factors(stage_.affine(row, output), levels_.unit());
  }

  // Reads a scale for every value. Where values share one, the compiler merges the loads.
  FMHA_DEVICE u32 weights(int k, int half) const {
    Factors pairs[2];
    int which[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int lane_k = k | fragment::column(ptx::lane(), 0), n = place_.first_n | lane_n(0);
      const int input = kTiling.transposed ? n | half : lane_k | i;
      const int output = kTiling.transposed ? lane_k : n;
      which[i] = kTiling.transposed ? i : half;
      pairs[i] = factors(scale_row(input, output + which[i]), output);
    }
    return Scale::weights(levels(k, half), Scale::picked(pairs[0], which[0], pairs[1], which[1]));
  }

  const QuantizedStage<kTiling>& stage_;
  WeightOrigin origin_;
  const Levels<kTiling>& levels_;
  LanePlace<kTiling> place_;
  u32 words_[kWords];
  Factors shares_[kTiling.k / kShareK];
};

}  // namespace fmha
