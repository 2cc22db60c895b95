// A 128-bit FNV-1a hash. It guards against accidents, not against an adversary.
#pragma once

#include <string>
#include <string_view>

namespace fmha::runtime {

class Digest {
 public:
  static constexpr size_t kHexDigits = 32;

  // Lengths are hashed too, so that "ab", "c" differs from "a", "bc".
  Digest& add(std::string_view piece) {
    mix(std::to_string(piece.size()) + ":");
    mix(piece);
    return *this;
  }

  std::string hex() const {
    std::string digits;
    for (int shift = 124; shift >= 0; shift -= 4) digits += "0123456789abcdef"[int(state_ >> shift) & 15];
    return digits;
  }

 private:
  using u128 = __uint128_t;

  void mix(std::string_view bytes) {
    constexpr u128 kPrime = u128(1) << 88 | 0x13b;
    for (const unsigned char byte : bytes) state_ = (state_ ^ byte) * kPrime;
  }

  u128 state_ = u128(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
};

}  // namespace fmha::runtime
