// How kernels read a call's operands. XLA passes a slice of a larger buffer in place, at any byte's address.
#pragma once

#include "base/base.h"

namespace fmha {

// The generated source defines the macro for a call that has a misaligned operand.
#ifdef FMHA_MISALIGNED_OPERANDS
constexpr bool kMisalignedOperands = true;
#else
constexpr bool kMisalignedOperands = false;
#endif

// Loads the aligned words that lie wholly inside the value, and the other four bytes one at a time.
template <int kWords>
struct MisalignedWords {
  u32 x[kWords] = {};

  FMHA_CONSTEXPR explicit MisalignedWords(const unsigned char* bytes) {
    const int head = -reinterpret_cast<u64>(bytes) % 4;  // The bytes before the first aligned word.
    u32 ends = 0;
    for (int i = 0; i < 4; ++i) ends |= u32(bytes[i < head ? i : 4 * (kWords - 1) + i]) << 8 * i;
    const u32 head_mask = (1u << 8 * head) - 1;
    u32 carry = ends & head_mask;
    for (int i = 0; i + 1 < kWords; ++i) {
      const u64 shifted = u64(reinterpret_cast<const u32*>(bytes + head)[i]) << 8 * head;
      x[i] = carry | u32(shifted), carry = shifted >> 32;
    }
    x[kWords - 1] = carry | (ends & ~head_mask);
  }
};

// Every load that a thread makes from an operand goes through this, unless it is of a single byte.
template <class T>
FMHA_CONSTEXPR T load_operand(const T* from) {
  if constexpr (!kMisalignedOperands || sizeof(T) == 1) {
    return *from;
  } else if constexpr (const auto* bytes = reinterpret_cast<const unsigned char*>(from); sizeof(T) == 2) {
    return __builtin_bit_cast(T, u16(bytes[0] | bytes[1] << 8));
  } else {
    return __builtin_bit_cast(T, MisalignedWords<sizeof(T) / 4>(bytes));
  }
}

}  // namespace fmha
