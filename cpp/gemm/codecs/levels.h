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

// 16-bit levels are divided by a "unit", and scales are multiplied by it. For a lookup table it is the power
// of two that brings the largest level between 1 and 2. Where 16 bits lack the range, a weight is infinite or
// NaN, never finite and wrong, and QuantizedEpilogue recomputes the results that it reached.
//
// A byte under a zero byte is a multiple of the least subnormal number. So one multiply-add makes a pair of
// integer codes into their shifted levels, exactly.
template <QuantizedTiling kTiling>
class Levels {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr bool kInFloat32 = kTiling.scales_in_float32(), kHasTable = kFormat.has_table();
  static constexpr bool kLooksUp = kTiling.uses_lookup_table(),
                        kHasOffsets = kFormat.codec == Codec::kOffsets;
  static constexpr bool kRoundsOffsets =
      kHasOffsets && kFormat.scale_dtype != kType && kFormat.scale_dtype != DType::kBFloat16;
  static constexpr bool kShiftsVary = kFormat.codec == Codec::kZeroPoints || kRoundsOffsets;
  static constexpr float kGain = kTiling.gain();
  static constexpr int kEntryBytes = kTiling.table_copies * 4;
  using OwnCodec = CodecOf<kFormat>;

 public:
  FMHA_DEVICE explicit Levels(char* shared) : entries_(shared + kTiling.table_offset()) {
    // The shuffle hides the constant, or ptxas would reload the multiply-add's other one again and again.
    constexpr int kMiddle = kFormat.bits - 1 - kIntegerExponent;
    if constexpr (kFormat.codec == Codec::kInteger)
      fixed_shifts_ = ptx::shuffle((0x80008000 | powers_of_two(kMiddle, kMiddle)) + ptx::lane(), 0);
  }

  // Writes the lookup table. A barrier must follow.
  template <int kThreads>
  FMHA_DEVICE void fill(const float* table, int thread) {
    if constexpr (kLooksUp) {
#pragma unroll
      for (int first = 0; first < 256; first += kThreads) write_entry(table, first + thread);
    }
  }

  // Two integer codes as subnormal numbers, and the factors that divide each by the unit.
  struct Integers {
    u32 codes, steps;
  };

  // With 8 bits, the levels of two bytes.
  FMHA_DEVICE auto of_bytes(u32 word, int low, int high) const {
    if constexpr (kLooksUp) {
      return FloatPair{ptx::from_bits(entry(word, low)), ptx::from_bits(entry(word, high))};
    } else if constexpr (kInFloat32) {
      return widened_e4m3(ptx::byte_perm(word, 0, low + (high << 4)));
    } else {
      return Integers{ptx::byte_perm(word, 0, 0x4040 + low + (high << 8)), powers_of_two(kTop, kTop)};
    }
  }

  // With 4 bits, those of a byte's two codes.
  FMHA_DEVICE auto of_byte(u32 word, int byte) const {
    if constexpr (kLooksUp) {
      return entry(word, byte);
    } else {
      // The digit c repeats the top bit of a low nibble's byte, which gives the zeros.
      return Integers{ptx::byte_perm(word & 0xf0f0f0f0, word & 0x0f0f0f0f, 0xc4c0 + byte * 0x101),
                      powers_of_two(kTop - 4, kTop)};
    }
  }

  // With 4 bits, those of the first or the second code in each of two bytes.
  FMHA_DEVICE auto of_nibbles(u16 bytes, int which) const {
    if constexpr (kLooksUp) {
      return ptx::byte_perm(entry(bytes, 0), entry(bytes, 1), which ? 0x7632 : 0x5410);
    } else {
      const int place = which ? 0 : 4;
      return Integers{ptx::byte_perm(bytes, 0, 0x4140) & 0x000f000f << place,
                      powers_of_two(kTop - place, kTop - place)};
    }
  }

  // Pairs, as `weights` takes them.
  struct Packed {
    u32 scales, shifts, offsets;

    // Of `make(member)`, for those that the format uses.
    template <class Make>
    static FMHA_DEVICE Packed of(Make make) {
      return {make(&Packed::scales), kShiftsVary ? make(&Packed::shifts) : 0,
              kHasOffsets ? make(&Packed::offsets) : 0};
    }
  };
  using Factors = Conditional<kInFloat32, Affine, Packed>;

  FMHA_DEVICE Factors factors(Affine x) const {
    if constexpr (kInFloat32) {
      return x;
    } else {
      if constexpr (kRoundsOffsets) x = centered(x);
      const auto times = [](FloatPair x, float factor) {
        return ptx::pack<kType>(x.x[0] * factor, x.x[1] * factor);
      };
      return {times(x.scales, unit_), kShiftsVary ? times(x.shifts, 1 / kIntegerUnit) : 0,
              kHasOffsets ? times(x.offsets, kGain) : 0};
    }
  }

  // The one at `i` in `first`, and the one at `j` in `second`. Packed, this is often free: an instruction can
  // take either half of a register twice.
  static FMHA_DEVICE Factors picked(Factors first, int i, Factors second, int j) {
    if constexpr (kInFloat32) {
      return {{first.scales.x[i], second.scales.x[j]}};
    } else {
      return Packed::of([&](auto member) { return ptx::pick_halves(first.*member, i, second.*member, j); });
    }
  }

  static FMHA_DEVICE u32 weights(FloatPair levels, Affine x) {
    return ptx::pack<kType>(levels.x[0] * x.scales.x[0], levels.x[1] * x.scales.x[1]);
  }
  static FMHA_DEVICE u32 weights(u32 levels, Packed x) {
    return ptx::multiply_add<kType>(levels, x.scales, x.offsets);
  }
  FMHA_DEVICE u32 weights(Integers pair, Packed x) const {
    return weights(ptx::multiply_add<kType>(pair.codes, pair.steps, kShiftsVary ? x.shifts : fixed_shifts_),
                   x);
  }

 private:
  static constexpr int kExponent = 0x7f800000;
  // Of the 16-bit type: its greatest exponent, and the bits of its fraction.
  static constexpr int kTop = kType == DType::kFloat16 ? 15 : 127,
                       kFraction = kType == DType::kFloat16 ? 10 : 7;
  // The least subnormal number times the greatest power of two is one over this unit.
  static constexpr int kIntegerExponent = kFraction - 1;
  static constexpr float kIntegerUnit = 1 << kIntegerExponent;

  static FMHA_CONSTEXPR u32 powers_of_two(int low, int high) {
    return u32(kTop + low) << kFraction | u32(kTop + high) << (16 + kFraction);
  }

  // With 4 bits it holds two levels.
  FMHA_DEVICE u32 entry(u32 word, int byte) const {
    const u32 own_copy = ptx::lane() % kTiling.table_copies * 4;
    return *reinterpret_cast<const u32*>(entries_ + ptx::scaled_byte(word, byte, kEntryBytes, own_copy));
  }

  // Moves whole steps from the offset to the shift, so that the weight nearest to zero is the offset.
  // Rounding the scale and the offset then moves each weight by a fraction of itself, and not the whole block
  // by a fraction of its largest, which would add up over inputs of one sign.
  static FMHA_DEVICE Affine centered(Affine x) {
    constexpr float kLastCode = (1 << kFormat.bits) - 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float zero_code = fminf(fmaxf(-x.offsets.x[i] * ptx::reciprocal(x.scales.x[i]), 0), kLastCode);
      x.shifts.x[i] = 0x1p23f - (zero_code + 0x1p23f);
      x.offsets.x[i] = fmaf(-x.shifts.x[i], x.scales.x[i], x.offsets.x[i]);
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
      unit_ = OwnCodec::kUnit, inverse_ = 1.f / OwnCodec::kUnit;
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
  u32 fixed_shifts_ = 0;
  float unit_ = kIntegerUnit * kGain, inverse_ = 0;  // `unit_` includes the gain.
};

}  // namespace fmha
