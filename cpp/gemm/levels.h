// Turns codes into "levels": the table's values, or the integers about their middle, in x's dtype.
#pragma once

#include "core/gemm.h"
#include "tile/registers.h"

namespace fmha {

// Levels are counted in a unit, a power of two that brings the largest between 1 and 2. A scale times the
// unit is then as large as its block's weights, so float16 has range for it whenever it has for them.
template <GemmTiling kTiling>
class Levels {
  static constexpr WeightFormat kFormat = kTiling.format;
  static constexpr DType kType = kTiling.dtype;
  static constexpr int kCodes = 1 << kFormat.bits, kEntryBytes = kTiling.table_copies * 4;

 public:
  static constexpr int kMiddle = kCodes / 2;

  FMHA_DEVICE Levels(char* shared, const GemmJob& job, int batch)
      : entries_(shared + kTiling.table_offset()), table_(job.table + i64(batch) * job.table_step) {
    if constexpr (kFormat.has_table) {
      constexpr int kOne = 0x3f800000, kExponent = 0x7f800000, kBound = 100 << 23;
      int exponent = kOne - kBound;
#pragma unroll
      for (int code = 0; code < kCodes; code += kWarpSize) {
        exponent = greatest(exponent,
                            reinterpret_cast<const int*>(table_)[(code + ptx::lane()) % kCodes] & kExponent);
      }
#pragma unroll
      for (int bit = 1; bit < least(kCodes, kWarpSize); bit *= 2)
        exponent = greatest(exponent, ptx::exchange(exponent, bit));
      exponent = least(exponent, kOne + kBound);
      unit_ = ptx::from_bits(exponent), inverse_ = ptx::from_bits(2 * kOne - exponent);
    }
  }

  // Writes an entry for each byte: its two levels, or with 8 bits its one. A barrier must follow.
  template <int kThreads>
  FMHA_DEVICE void fill(int thread) const {
    constexpr int kRuns = kTiling.table_bytes() / 16;
#pragma unroll
    for (int first = 0; first < kRuns; first += kThreads) {
      if (first + kThreads > kRuns && first + thread >= kRuns) break;
      const int byte = floor_div(first + thread, kEntryBytes / 16);
      const u32 entry = kFormat.bits == 4 ? ptx::pack<kType>(level(byte >> 4), level(byte & 15))
                                          : ptx::pack<kType>(level(byte), 0);
      reinterpret_cast<Vector<u32, 4>*>(entries_)[first + thread] = {entry, entry, entry, entry};
    }
  }

  FMHA_DEVICE float unit() const { return unit_; }

  FMHA_DEVICE u32 entry(u32 word, int byte) const {
    const u32 own_copy = ptx::lane() % kTiling.table_copies * 4;
    return *reinterpret_cast<const u32*>(entries_ + ptx::scaled_byte(word, byte, kEntryBytes, own_copy));
  }

  // The levels of two 8-bit codes.
  FMHA_DEVICE u32 pair(u32 word, int low, int high) const {
    if constexpr (kTiling.looks_up()) {
      return ptx::pick_bytes(entry(word, low), entry(word, high), 0x5410);
    } else {
      // Under the high byte 0x4c, a code is the float16 number 16 + code / 64.
      constexpr u32 kOnes = 0x3c003c00, kMinus18s = 0xcc80cc80;
      return ptx::multiply_add<kType>(ptx::pick_bytes(word, 0x4c, 0x4040 + low + (high << 8)), kOnes,
                                      kMinus18s);
    }
  }

 private:
  FMHA_DEVICE float level(int code) const {
    return (kFormat.has_table ? table_[code] : float(code - kMiddle)) * inverse_;
  }

  char* entries_;
  const float* table_;
  float unit_ = kMiddle / 2, inverse_ = 2.f / kMiddle;
};

}  // namespace fmha
