// From words of codes to pairs of 16-bit weights, as fast as each codec allows.
#pragma once

#include "gemm/codecs/formats.h"
#include "gemm/params/quantized.h"

namespace fmha {

template <QuantizedTiling kTiling>
FMHA_DEVICE const float* table_of(const QuantizedJob& job, int batch) {
  if constexpr (!kTiling.format.has_table())
    return nullptr;
  else
    return job.table + (i64(job.table_batches.at<kTiling.batch_runs>(batch)) << kTiling.format.bits);
}

// 16-bit levels are divided by a "unit", the power of two that
// brings the largest between 1 and 2, so a scale times the unit is about its block's largest weight. Where 16
// bits still lack the range, a weight is infinite or NaN, never finite and wrong, and QuantizedEpilogue
// recomputes the results that it reached.
template <QuantizedTiling kTiling>
class Levels {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr bool kInFloat32 = kTiling.scales_in_float32(), kHasTable = kFormat.has_table();
  static constexpr bool kLooksUp = kTiling.uses_lookup_table(),
                        kHasOffsets = kFormat.codec == Codec::kOffsets;
  static constexpr bool kRoundsOffsets =
      kHasOffsets && kFormat.scale_dtype != kType && kFormat.scale_dtype != DType::kBFloat16;
  static constexpr bool kHasShifts =
      kFormat.codec == Codec::kZeroPoints || kRoundsOffsets || (kHasOffsets && kFormat.bits == 8);
  // By kIntegerBias.
  static constexpr bool kIsBiased = kInFloat32 && !kLooksUp && kFormat.codec != Codec::kFp8;
  static constexpr float kGain = kTiling.gain();
  static constexpr int kEntryBytes = kTiling.table_copies * 4;
  using OwnCodec = CodecOf<kFormat>;

 public:
  FMHA_DEVICE explicit Levels(char* shared) : entries_(shared + kTiling.table_offset()) {}

  // Writes the lookup table. A barrier must follow.
  template <int kThreads>
  FMHA_DEVICE void fill(const float* table, int thread) {
    if constexpr (kLooksUp) {
#pragma unroll
      for (int first = 0; first < 256; first += kThreads) write_entry(table, first + thread);
    } else if constexpr (!kInFloat32) {
      find_unit(table);
    }
  }

  // With 4 bits, the levels of a byte's two codes.
  FMHA_DEVICE u32 entry(u32 word, int byte) const {
    const u32 own_copy = ptx::lane() % kTiling.table_copies * 4;
    return *reinterpret_cast<const u32*>(entries_ + ptx::scaled_byte(word, byte, kEntryBytes, own_copy));
  }

  // With 8 bits, the levels of two bytes.
  FMHA_DEVICE auto pair(u32 word, int low, int high) const {
    if constexpr (kLooksUp) {
      return FloatPair{ptx::from_bits(entry(word, low)), ptx::from_bits(entry(word, high))};
    } else if constexpr (kFormat.codec == Codec::kFp8) {
      return widened_e4m3(ptx::byte_perm(word, 0, low + (high << 4)));
    } else if constexpr (kIsBiased) {
      const auto biased = [&](int byte) {
        return ptx::from_bits(ptx::byte_perm(word, 0x47, 0x4505 + (byte << 4)));
      };
      return FloatPair{biased(low), biased(high)};
    } else if constexpr (kType == DType::kFloat16) {
      // Under the high byte 0x48, a code is the float16 number 8 + code / 128.
      constexpr u32 kMinusNines = 0xc880c880;
      return ptx::multiply_add<kType>(ptx::byte_perm(word, 0x48, 0x4040 + low + (high << 8)), kOnes,
                                      kMinusNines);
    } else {
      // Under the high byte 0x40, a code's lower 7 bits make 2 + those / 64. With the eighth, the inverted
      // bits make -1/2 or -1.
      constexpr u32 kFours = 0x40804080;
      const u32 codes = ptx::byte_perm(word, 0x40, 0x4040 + low + (high << 8));
      return ptx::multiply_add<kType>(~codes & 0xff80ff80, kFours, codes & 0xff7fff7f);
    }
  }

  // Pairs, as `weights` takes them.
  struct Packed {
    u32 scales, shifts, offsets;

    // Of `make(member)`, for those that the format uses.
    template <class Make>
    static FMHA_DEVICE Packed of(Make make) {
      return {make(&Packed::scales), kHasShifts ? make(&Packed::shifts) : 0,
              kHasOffsets ? make(&Packed::offsets) : 0};
    }
  };
  using Factors = Conditional<kInFloat32, Affine, Packed>;

  FMHA_DEVICE Factors factors(Affine x) const {
    if constexpr (!kInFloat32) {
      if constexpr (kRoundsOffsets) x = centered(x);
      const auto times = [](FloatPair x, float factor) {
        return ptx::pack<kType>(x.x[0] * factor, x.x[1] * factor);
      };
      return {times(x.scales, unit_), times(x.shifts, kGain / unit_),
              kHasOffsets ? times(x.offsets, kGain) : 0};
    } else {
#pragma unroll
      for (int i = 0; i < 2 && kIsBiased; ++i) {
        if constexpr (kHasShifts) {
          x.shifts.x[i] -= kIntegerBias;
        } else {
          // With 15 bits of the scale, its product with the bias is exact.
          float& scale = x.scales.x[i];
          if (kFormat.scale_dtype == DType::kFloat32) scale = ptx::from_bits(ptx::to_bits(scale) & ~0x1ff);
          x.offsets.x[i] = scale * -kIntegerBias;
        }
      }
      return x;
    }
  }

  // The one at `i` in `first`, and the one at `j` in `second`. Packed, this is often free: an instruction can
  // take either half of a register twice.
  static FMHA_DEVICE Factors picked(Factors first, int i, Factors second, int j) {
    if constexpr (kInFloat32) {
      const auto pick = [&](auto member) { return FloatPair{(first.*member).x[i], (second.*member).x[j]}; };
      return {pick(&Affine::scales), pick(&Affine::shifts), pick(&Affine::offsets)};
    } else {
      return Packed::of([&](auto member) { return ptx::pick_halves(first.*member, i, second.*member, j); });
    }
  }

  template <class Pair>
  static FMHA_DEVICE u32 weights(Pair levels, Factors x) {
    if constexpr (kInFloat32) {
      const auto weight = [&](int i) {
        return fmaf(kHasShifts ? levels.x[i] + x.shifts.x[i] : levels.x[i], x.scales.x[i], x.offsets.x[i]);
      };
      return ptx::pack<kType>(weight(0), weight(1));
    } else {
      if constexpr (kHasShifts) levels = ptx::multiply_add<kType>(levels, kOnes, x.shifts);
      return ptx::multiply_add<kType>(levels, x.scales, x.offsets);
    }
  }

 private:
  static constexpr int kExponent = 0x7f800000;
  static constexpr u32 kOnes = kType == DType::kFloat16 ? 0x3c003c00 : 0x3f803f80;
  // Under the high byte 0x47, a code is the float32 number 32768 + code, which exceeds its level by this.
  static constexpr float kIntegerBias = 32768 + 128;

  // Moves whole steps from the offset to the shift, so that the weight nearest to zero is the offset.
  // Rounding the scale and the offset then moves each weight by a fraction of itself, and not the whole block
  // by a fraction of its largest, which would add up over inputs of one sign.
  static FMHA_DEVICE Affine centered(Affine x) {
    constexpr float kTop = (1 << kFormat.bits) - 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float zero_code = fminf(fmaxf(-x.offsets.x[i] * ptx::reciprocal(x.scales.x[i]), 0), kTop);
      const float steps = zero_code + 0x1p23f - 0x1p23f;
      x.shifts.x[i] -= steps, x.offsets.x[i] = fmaf(steps, x.scales.x[i], x.offsets.x[i]);
    }
    return x;
  }

  FMHA_DEVICE void write_entry(const float* table, int byte) {
    Vector<u32, 4> copies;  // For four lanes.
    if constexpr (kInFloat32) {
      const u32 own = ptx::to_bits(OwnCodec::level(byte & 255, table));
      copies = {own, own, own, own};
    } else {
      const float high = OwnCodec::level(byte >> 4 & 15, table), low = OwnCodec::level(byte & 15, table);
      find_unit(table);  // Only now, so that its load overlaps those.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        copies.x[i] = ptx::pack<kType>(dithered(high, 2 * i), dithered(low, 2 * i + 1));
    }
    if (byte >= 256) return;
    // Adjacent threads start in different banks.
#pragma unroll
    for (int i = 0; i < kEntryBytes; i += 16)
      *reinterpret_cast<Vector<u32, 4>*>(entries_ + byte * kEntryBytes +
                                         ((i ^ byte * 16) & (kEntryBytes - 1))) = copies;
  }

  FMHA_DEVICE void find_unit(const float* table) {
    if constexpr (kHasTable) {
      constexpr int kOne = 0x3f800000, kBound = 100 << 23;
      const float own = OwnCodec::level(ptx::lane() % 16, table);
      int exponent = clamp(ptx::to_bits(own) & kExponent, kOne - kBound, kOne + kBound);
#pragma unroll
      for (int bit = 1; bit < 16; bit *= 2) exponent = greatest(exponent, ptx::shuffle_xor(exponent, bit));
      unit_ = ptx::from_bits(exponent), inverse_ = ptx::from_bits(2 * kOne - exponent);
      if (ptx::any_lane(loses_digits(own))) inverse_ = ptx::infinity();
    } else {
      unit_ = OwnCodec::kUnit / (!kLooksUp && kType == DType::kBFloat16 ? 2 : 1),
      inverse_ = 1.f / OwnCodec::kUnit;
    }
    unit_ *= kGain;
  }

  // Whether an entry is too far below the table's largest for a 16-bit level. In float16, an error under
  // 2^-36 is harmless: no finite scale can bring it to half the least weight.
  FMHA_DEVICE bool loses_digits(float entry) const {
    constexpr bool kIsHalf = kType == DType::kFloat16;
    constexpr float kRounding = kIsHalf ? 0x1p-11f : 0x1p-8f, kHarmless = kIsHalf ? 0x1p-41f * kGain : 0;
    const float kept = ptx::unpack<kType>(ptx::pack<kType>(entry * inverse_, 0), 0) * unit_;
    return fabsf(kept - entry) > fabsf(entry) * kRounding + kHarmless * unit_;
  }

  // A level that always rounded the same way would bias a sum in proportion to K. So each of 8 adjacent terms
  // first moves it by a different fraction of an ulp, and the rounding is unbiased on average.
  FMHA_DEVICE float dithered(float level, int term) const {
    constexpr int kSixteenth = kHasTable << (kType == DType::kFloat16 ? 9 : 12);
    const int bits = ptx::to_bits(level);
    const bool is_normal = (bits & kExponent) != 0 && (bits & kExponent) != kExponent;
    return ptx::from_bits(bits + (is_normal ? (2 * term - 7) * kSixteenth : 0)) * inverse_;
  }

  char* entries_;
  float unit_ = 0, inverse_ = 0;  // `unit_` includes the gain.
};

}  // namespace fmha
