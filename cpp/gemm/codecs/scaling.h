// From levels to pairs of 16-bit weights: applies the shifts, the scales and the offsets.
#pragma once

#include "gemm/codecs/levels.h"

namespace fmha {

template <QuantizedTiling kTiling>
class Scaling {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.decoded_dtype();
  static constexpr bool kInFloat32 = kTiling.scales_in_float32(),
                        kHasOffsets = kFormat.codec == Codec::kOffsets;
  static constexpr bool kRoundsScales = !kInFloat32 && kTiling.has_wide_scales();
  static constexpr bool kRoundsOffsets = kHasOffsets && kRoundsScales;
  // In the transpose, each term of a sum has a scale of its own.
  static constexpr bool kDithersScales = kRoundsScales && !kTiling.transposed;
  static constexpr bool kShiftsVary = kFormat.codec == Codec::kZeroPoints || kRoundsOffsets;
  static constexpr float kGain = kTiling.gain();

 public:
  // For two outputs. Scales that are still to be dithered stay in float32.
  template <class Scales>
  struct Pairs {
    Scales scales;
    u32 shifts, offsets;

    FMHA_DEVICE Pairs of_lane(int lane) const {
      const auto of = [&](auto x) { return ptx::shuffle(x, lane); };
      Pairs found{{}, kShiftsVary ? of(shifts) : 0, kHasOffsets ? of(offsets) : 0};
      if constexpr (kDithersScales)
        found.scales = {of(scales.x[0]), of(scales.x[1])};
      else
        found.scales = of(scales);
      return found;
    }
  };
  using Packed = Pairs<u32>;
  using Factors = Conditional<kInFloat32, Affine, Conditional<kDithersScales, Pairs<FloatPair>, Packed>>;

  // `unit` is that of Levels.
  static FMHA_DEVICE Factors factors(Affine x, float unit) {
    if constexpr (kInFloat32) {
      return x;
    } else {
      if constexpr (kRoundsOffsets) x = centered(x);
      Factors found{{},
                    kShiftsVary ? packed<kType>(times(x.shifts, 1 / Levels<kTiling>::kIntegerUnit)) : 0,
                    kHasOffsets ? packed<kType>(times(x.offsets, kGain)) : 0};
      if constexpr (kDithersScales)
        found.scales = times(x.scales, unit * kJustUnder);
      else
        found.scales = packed<kType>(times(x.scales, unit));
      return found;
    }
  }

  // As `weights` takes them: the one at `i` in `first`, and the one at `j` in `second`. Packed, this is often
  // free: an instruction can take either half of a register twice.
  static FMHA_DEVICE auto picked(Factors first, int i, Factors second, int j) {
    if constexpr (kInFloat32) {
      return Affine{{first.scales.x[i], second.scales.x[j]}, {}, {first.offsets.x[i], second.offsets.x[j]}};
    } else {
      const auto pick = [&](u32 a, u32 b) { return ptx::pick_halves(a, i, b, j); };
      Packed found{0, kShiftsVary ? pick(first.shifts, second.shifts) : 0,
                   kHasOffsets ? pick(first.offsets, second.offsets) : 0};
      if constexpr (kDithersScales) {
        // It runs against the table's dither, so that the two nearly cancel in each weight. In a short block
        // the bias is small, and a lane's two terms can share a rounding.
        constexpr bool kIsShort = kFormat.block_size <= 32;
        const float term = kDitheredTerms - (kIsShort ? 1.5f : 1) - fragment::column(ptx::lane(), 0);
        found.scales = pick(rounded(first.scales, term), rounded(second.scales, kIsShort ? term : term - 1));
      } else {
        found.scales = pick(first.scales, second.scales);
      }
      return found;
    }
  }

  static FMHA_DEVICE u32 weights(FloatPair levels, Affine x) {
    const auto weight = [&](int i) { return fmaf(levels.x[i], x.scales.x[i], x.offsets.x[i]); };
    return packed<kType>({weight(0), weight(1)});
  }
  static FMHA_DEVICE u32 weights(u32 levels, Packed x) {
    if constexpr (kTiling.rounds_weights()) {
      // Around 1,536, float16 counts in ones, and its low byte is the difference as an int8.
      constexpr u32 kOnes = 0x3c003c00, k1536 = 0x66006600;
      if constexpr (!kHasOffsets) return ptx::multiply_add<kType>(levels, x.scales, k1536);
      return ptx::multiply_add<kType>(ptx::multiply_add<kType>(levels, x.scales, x.offsets), kOnes, k1536);
    } else {
      return ptx::multiply_add<kType>(levels, x.scales, x.offsets);
    }
  }
  static FMHA_DEVICE u32 weights(IntegerPair pair, Packed x) {
    return weights(ptx::multiply_add<kType>(pair.codes, pair.steps, kShiftsVary ? x.shifts : pair.shifts), x);
  }

 private:
  // Rounding the offset would move the whole block one way. So whole steps go from it to the shift, until it
  // is the weight nearest to zero. That is then rounded, and the shift makes up for the difference.
  static FMHA_DEVICE Affine centered(Affine x) {
    constexpr float kLastCode = (1 << kFormat.bits) - 1;
    FloatPair inverses;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      inverses.x[i] = ptx::reciprocal(x.scales.x[i]);
      const float zero_code = fminf(fmaxf(-x.offsets.x[i] * inverses.x[i], 0), kLastCode);
      x.shifts.x[i] = 0x1p23f - (zero_code + 0x1p23f);
      x.offsets.x[i] = fmaf(-x.shifts.x[i], x.scales.x[i], x.offsets.x[i]);
    }
    const FloatPair kept = times(widened<kType>(packed<kType>(times(x.offsets, kGain))), 1 / kGain);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // With more steps than this, the block's weights are all but equal, and round alike in any case.
      const float steps = (x.offsets.x[i] - kept.x[i]) * inverses.x[i];
      if (fabsf(steps) < 4096) x.shifts.x[i] += steps;
    }
    return x;
  }

  static FMHA_DEVICE u32 rounded(FloatPair x, float term) {
    return ptx::pack<kType>(dithered<kType>(x.x[0], term), dithered<kType>(x.x[1], term));
  }
};

}  // namespace fmha
