// From codes to weights. A code's "level" is its value in the table or, for integers, `code - kMiddle`.
#pragma once

#include "base/operand.h"
#include "gemm/params/quantized.h"
#include "tile/registers.h"

namespace fmha {

// With float32 levels, a weight is rounded once. 16-bit levels are divided by a "unit", the power of two that
// brings the largest between 1 and 2, so a scale times the unit is about its block's largest weight. Where 16
// bits still lack the range, a weight is infinite or NaN, never finite and wrong, and QuantizedEpilogue
// recomputes the results that it reached.
template <QuantizedTiling kTiling>
class Levels {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr bool kInFloat32 = kTiling.scales_in_float32();
  static constexpr float kGain = kTiling.gain();
  static constexpr int kMiddle = 1 << (kFormat.bits - 1), kEntryBytes = kTiling.table_copies * 4;

 public:
  FMHA_DEVICE Levels(char* shared, const QuantizedJob& job, int batch)
      : entries_(shared + kTiling.table_offset()),
        table_(reinterpret_cast<const int*>(job.table) +
               (i64(job.table_batches.at<kTiling.batch_runs>(batch)) << kTiling.format.bits)) {
    if constexpr (kFormat.has_table && !kInFloat32) {
      constexpr int kOne = 0x3f800000, kBound = 100 << 23;
      const int own = load_operand(table_ + ptx::lane() % 16);
      int exponent = clamp(own & kExponent, kOne - kBound, kOne + kBound);
#pragma unroll
      for (int bit = 1; bit < 16; bit *= 2) exponent = greatest(exponent, ptx::shuffle_xor(exponent, bit));
      unit_ = ptx::from_bits(exponent), inverse_ = ptx::from_bits(2 * kOne - exponent);
      if (ptx::any_lane(loses_digits(ptx::from_bits(own)))) inverse_ = ptx::infinity();
      unit_ *= kGain;
    }
  }

  // Writes the lookup table, four lanes' copies of an entry at a time. A barrier must follow.
  template <int kThreads>
  FMHA_DEVICE void fill(int thread) const {
    constexpr int kVectors = kTiling.table_bytes() / 16;
#pragma unroll
    for (int first = 0; first < kVectors; first += kThreads) {
      if (first + kThreads > kVectors && first + thread >= kVectors) break;
      const int byte = floor_div(first + thread, kEntryBytes / 16);
      char* to = entries_ + (first + thread) * 16;
      if constexpr (kInFloat32) {
        const float own = kFormat.has_table ? ptx::from_bits(load_operand(table_ + byte)) : byte - kMiddle;
        *reinterpret_cast<Vector<float, 4>*>(to) = {own, own, own, own};
      } else {
        const auto both = [&](int lane) {
          return ptx::pack<kType>(dithered(byte >> 4, 2 * lane), dithered(byte & 15, 2 * lane + 1));
        };
        *reinterpret_cast<Vector<u32, 4>*>(to) = {both(0), both(1), both(2), both(3)};
      }
    }
  }

  // With 4 bits, the levels of a byte's two codes.
  FMHA_DEVICE u32 entry(u32 word, int byte) const {
    const u32 own_copy = ptx::lane() % kTiling.table_copies * 4;
    return *reinterpret_cast<const u32*>(entries_ + ptx::scaled_byte(word, byte, kEntryBytes, own_copy));
  }

  // With 8 bits, the levels of two bytes.
  FMHA_DEVICE auto pair(u32 word, int low, int high) const {
    if constexpr (kInFloat32) {
      return Vector<float, 2>{ptx::from_bits(entry(word, low)), ptx::from_bits(entry(word, high))};
    } else {
      // Under the high byte 0x48, a code is the float16 number 8 + code / 128.
      constexpr u32 kOnes = 0x3c003c00, kMinusNines = 0xc880c880;
      return ptx::multiply_add<kType>(ptx::byte_perm(word, 0x48, 0x4040 + low + (high << 8)), kOnes,
                                      kMinusNines);
    }
  }

  template <class Pair>
  FMHA_DEVICE u32 weights(Pair levels, const float (&scales)[2], const float (&offsets)[2]) const {
    if constexpr (kInFloat32) {
      const auto middle = [&](int i) {
        return kFormat.has_offsets ? fmaf(scales[i], kMiddle, offsets[i]) : 0;
      };
      return ptx::pack<kType>(fmaf(levels.x[0], scales[0], middle(0)),
                              fmaf(levels.x[1], scales[1], middle(1)));
    } else {
      // For integers the unit is kMiddle.
      const auto middle = [&](int i) { return fmaf(offsets[i], kGain, scales[i] * unit_); };
      return ptx::multiply_add<kType>(levels, ptx::pack<kType>(scales[0] * unit_, scales[1] * unit_),
                                      kFormat.has_offsets ? ptx::pack<kType>(middle(0), middle(1)) : 0);
    }
  }

 private:
  static constexpr int kExponent = 0x7f800000;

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
  FMHA_DEVICE float dithered(int code, int term) const {
    if constexpr (!kFormat.has_table) return (code - kMiddle) * inverse_;
    constexpr int kSixteenth = 1 << (kType == DType::kFloat16 ? 9 : 12);
    const int bits = load_operand(table_ + code);
    return ptx::from_bits(bits + (bits & kExponent ? (2 * term - 7) * kSixteenth : 0)) * inverse_;
  }

  char* entries_;
  const int* table_;                                        // The bits of its floats.
  float unit_ = kMiddle * kGain, inverse_ = 1.f / kMiddle;  // `unit_` includes the gain.
};

}  // namespace fmha
