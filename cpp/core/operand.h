// How kernels read a call's operands. XLA passes a slice of a larger buffer in place, at any byte's address.
#pragma once

#include "core/base.h"

namespace fmha {

// The generated source defines the macro for a call that has a misaligned operand.
#ifdef FMHA_MISALIGNED_OPERANDS
constexpr bool kMisalignedOperands = true;
#else
constexpr bool kMisalignedOperands = false;
#endif

// Aligned loads of the words that lie whole within the value, and byte loads of the four bytes around them.
template <class T>
FMHA_CONSTEXPR T load_misaligned(const unsigned char* bytes) {
  constexpr int kWords = sizeof(T) / 4;
  T value{};
  if constexpr (kWords < 2) {
    __builtin_memcpy(&value, bytes, sizeof(T));
  } else {
    const int head = -reinterpret_cast<u64>(bytes) % 4;
    u32 ends = 0, words[kWords] = {};
    for (int i = 0; i < 4; ++i) ends |= u32(bytes[i < head ? i : sizeof(T) - 4 + i]) << 8 * i;
    u64 pending = ends & ((1u << 8 * head) - 1);
    ends ^= pending;
    for (int i = 0; i + 1 < kWords; ++i, pending >>= 32)
      words[i] = pending |= u64(reinterpret_cast<const u32*>(bytes + head)[i]) << 8 * head;
    words[kWords - 1] = pending | ends;
    __builtin_memcpy(&value, words, sizeof(T));
  }
  return value;
}

// Every load that a thread makes from an operand goes through this, unless it is of a single byte.
template <class T>
FMHA_CONSTEXPR T load_operand(const T* from) {
  if constexpr (kMisalignedOperands) {
    return load_misaligned<T>(reinterpret_cast<const unsigned char*>(from));
  } else {
    return *from;
  }
}

}  // namespace fmha
