// Converts 8-bit values to 16-bit ones. Every value is exact in both 16-bit types.
#pragma once

#include "base/vector.h"
#include "ptx/math.h"

namespace fmha {

// The low (0) or high (1) two bytes of `word`, as a float16 pair. The last argument gives their type.
FMHA_DEVICE u32 to_float16_pair(u32 word, int which, E4m3) {
  return ptx::e4m3_to_float16(ptx::half_of(word, which));
}

// Under the exponent of 1,024, the bits of a byte plus 128 are that number plus 1,024.
FMHA_DEVICE u32 to_float16_pair(u32 word, int which, signed char) {
  constexpr u32 kExponents = 0x64646464, kOnes = 0x3c003c00, kMinus1152 = 0xe480e480;
  const u32 raised = ptx::byte_perm(word ^ 0x80808080, kExponents, which ? 0x4342 : 0x4140);
  return ptx::multiply_add<DType::kFloat16>(raised, kOnes, kMinus1152);
}

// The eight values in two words.
template <DType kType, class Stored>
FMHA_DEVICE Vector<u32, 4> widened_bytes(Vector<u32, 2> words) {
  Vector<u32, 4> wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 pair = to_float16_pair(words.x[i / 2], i % 2, Stored{});
    wide.x[i] = kType == DType::kFloat16 ? pair
                                         : ptx::pack<kType>(ptx::unpack<DType::kFloat16>(pair, 0),
                                                            ptx::unpack<DType::kFloat16>(pair, 1));
  }
  return wide;
}

}  // namespace fmha
