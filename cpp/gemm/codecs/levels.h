// From words of codes to pairs of levels, as fast as each codec allows.
#pragma once

#include "gemm/codecs/dither.h"
#include "gemm/params/quantized.h"

namespace fmha {

template <QuantizedTiling kTiling>
FMHA_DEVICE const float* table_of(const QuantizedJob& job, int batch) {
  if constexpr (!kTiling.format.has_table())
    return nullptr;
  else
    return job.table + (i64(job.table_batches.at<kTiling.batch_runs>(batch)) << kTiling.format.bits);
}

// A byte under a zero byte is a multiple of the least subnormal number. So one exact multiply-add, of these
// three pairs, makes two integer codes into their shifted levels.
struct IntegerPair {
  u32 codes, steps, shifts;
};

// 16-bit levels are divided by a "unit", and scales are multiplied by it. For a lookup table it is the power
// of two that brings the largest level between 1 and 2. Where 16 bits lack the range, a weight is infinite or
// NaN, never finite and wrong, and QuantizedEpilogue recomputes the results that it reached.
template <QuantizedTiling kTiling>
class Levels {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.decoded_dtype();
  static constexpr bool kInFloat32 = kTiling.scales_in_float32(), kHasTable = kFormat.has_table();
  static constexpr bool kLooksUp = kTiling.uses_lookup_table();
  static constexpr float kGain = kTiling.gain();
  static constexpr int kEntryBytes = kTiling.table_copies * 4;
  using OwnCodec = CodecOf<kFormat>;
  static constexpr int kTop = kType == DType::kFloat16 ? 15 : 127;  // The greatest exponent.
  static constexpr int kFraction = kFractionBits<kType>, kIntegerExponent = kFraction - 1;

 public:
  // The least subnormal number times the greatest power of two is one over this.
  static constexpr float kIntegerUnit = 1 << kIntegerExponent;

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

  // Times the gain.
  FMHA_DEVICE float unit() const { return unit_; }

  // With 8 bits, the levels of two bytes.
  FMHA_DEVICE auto of_bytes(u32 word, int low, int high) const {
    if constexpr (kLooksUp) {
      return FloatPair{ptx::from_bits(entry(word, low)), ptx::from_bits(entry(word, high))};
    } else if constexpr (kFormat.codec == Codec::kFp8 && !kInFloat32) {
      // One permutation serves both of the word's pairs.
      return ptx::e4m3_to_float16(ptx::half_of(ptx::byte_perm(word, 0, 0x3120), low));
    } else if constexpr (kFormat.codec == Codec::kFp8) {
      return widened_e4m3(ptx::byte_perm(word, 0, low + (high << 4)));
    } else if constexpr (kInFloat32) {
      return FloatPair{byte_as_float(word, low), byte_as_float(word, high)};
    } else {
      return IntegerPair{ptx::byte_perm(word, 0, 0x4040 + low + (high << 8)), powers_of_two(kTop, kTop),
                         fixed_shifts_};
    }
  }

  // With 4 bits, those of a byte's two codes.
  FMHA_DEVICE auto of_byte(u32 word, int byte) const {
    if constexpr (kLooksUp) {
      return entry(word, byte);
    } else {
      // The digit c repeats the top bit of a low nibble's byte, which gives the zeros.
      return IntegerPair{ptx::byte_perm(word & 0xf0f0f0f0, word & 0x0f0f0f0f, 0xc4c0 + byte * 0x101),
                         powers_of_two(kTop - 4, kTop), fixed_shifts_};
    }
  }

  // With 4 bits, those of the first or the second code in each of two bytes.
  FMHA_DEVICE auto of_nibbles(u16 bytes, int which) const {
    if constexpr (kLooksUp) {
      return ptx::byte_perm(entry(bytes, 0), entry(bytes, 1), which ? 0x7632 : 0x5410);
    } else {
      const int place = which ? 0 : 4;
      return IntegerPair{ptx::byte_perm(bytes, 0, 0x4140) & 0x000f000f << place,
                         powers_of_two(kTop - place, kTop - place), fixed_shifts_};
    }
  }

 private:
  static FMHA_CONSTEXPR u32 powers_of_two(int low, int high) {
    return u32(kTop + low) << kFraction | u32(kTop + high) << (16 + kFraction);
  }

  // With 4 bits it holds two levels.
  FMHA_DEVICE u32 entry(u32 word, int byte) const {
    const u32 own_copy = ptx::lane() % kTiling.table_copies * 4;
    return *reinterpret_cast<const u32*>(entries_ + ptx::scaled_byte(word, byte, kEntryBytes, own_copy));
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
      for (int i = 0; i < 4; ++i) {
        const FloatPair levels = times({high, low}, inverse_ * kJustUnder);
        copies.x[i] = kTiling.is_8bit() ? packed<kType>(times({high, low}, inverse_))
                                        : ptx::pack<kType>(dithered<kType>(levels.x[0], 2 * i),
                                                           dithered<kType>(levels.x[1], 2 * i + 1));
      }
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
      int exponent = clamp(ptx::to_bits(own) & kExponentMask, kOne - kBound, kOne + kBound);
#pragma unroll
      for (int bit = 1; bit < 16; bit *= 2) exponent = greatest(exponent, ptx::shuffle_xor(exponent, bit));
      unit_ = ptx::from_bits(exponent), inverse_ = ptx::from_bits(2 * kOne - exponent);
      if (!kTiling.is_8bit() && ptx::any_lane(loses_digits(own))) inverse_ = ptx::infinity();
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

  char* entries_;
  u32 fixed_shifts_ = 0;
  float unit_ = kFormat.codec == Codec::kFp8 ? 1 : kIntegerUnit * kGain, inverse_ = 0;
};

}  // namespace fmha
