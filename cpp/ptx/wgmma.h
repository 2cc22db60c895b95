// wgmma, Hopper's asynchronous warpgroup MMA: 64 x N x 32 bytes, accumulated in float32 or, for int8, in
// int32.
#pragma once

#include "base/swizzle.h"
#include "ptx/hopper.h"

namespace fmha::ptx {

// Describes a swizzled operand in shared memory. `slab_bytes` matters only for an MN-major operand.
FMHA_DEVICE u64 matrix_descriptor(u32 address_over_16, u32 slab_bytes) {
  constexpr u64 kSwizzle128 = 1ull << 62;
  return (address_over_16 + (slab_bytes / 16 << 16)) | u64(swizzle::kPeriodBytes / 16) << 32 | kSwizzle128;
}

// Describes an unswizzled, K-major operand. It is made of squares of 8 rows, each of 128 contiguous bytes,
// which lie these distances apart along K and along the rows.
FMHA_DEVICE u64 narrow_matrix_descriptor(const void* first, u32 k_bytes, u32 row_bytes) {
  return (address_over_16(first) + (k_bytes / 16 << 16)) | u64(row_bytes / 16) << 32;
}

// Orders earlier register accesses before the wgmmas that follow.
FMHA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FMHA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
FMHA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a use of `x` across the fence or wait beside this call.
FMHA_DEVICE void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FMHA_DEVICE void fence_operand(int& x) { asm volatile("" : "+r"(x)::"memory"); }
FMHA_DEVICE void fence_operand(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// A store of four registers that never happens, though ptxas cannot tell.
FMHA_DEVICE void pretend_to_use(const u32* x) {
  asm volatile(
      "{.reg .pred p; .reg .u32 n; mov.u32 n, %%nctaid.y; setp.gt.u32 p, n, 1; @p st.shared.v4.b32 [n], {%0, "
      "%1, %2, %3};}" ::"r"(x[0]),
      "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

// The instruction's text between its N and its operands. Float32 values are truncated to TF32.
template <DType kA, DType kB>
struct WgmmaTypes;
#define FMHA_TYPES(a, b, text)            \
  template <>                             \
  struct WgmmaTypes<DType::a, DType::b> { \
    static constexpr char kText[] = text; \
  }
FMHA_TYPES(kFloat16, kFloat16, "k16.f32.f16.f16");
FMHA_TYPES(kBFloat16, kBFloat16, "k16.f32.bf16.bf16");
FMHA_TYPES(kFloat32, kFloat32, "k8.f32.tf32.tf32");
FMHA_TYPES(kInt8, kInt8, "k32.s32.s8.s8");
FMHA_TYPES(kFloat8E4M3, kFloat8E4M3, "k32.f32.e4m3.e4m3");
FMHA_TYPES(kFloat8E4M3, kFloat8E5M2, "k32.f32.e4m3.e5m2");
FMHA_TYPES(kFloat8E5M2, kFloat8E4M3, "k32.f32.e5m2.e4m3");
FMHA_TYPES(kFloat8E5M2, kFloat8E5M2, "k32.f32.e5m2.e5m2");

// The text after its operands: the signs of a float a and b, and whether each 16-bit operand in shared memory
// is MN-major.
template <DType kType, bool... kMnMajor>
struct WgmmaImmediates {
  static_assert(bytes_of(kType) == 2 || !(kMnMajor || ...), "only 16-bit operands may be MN-major");
  static constexpr int kCount = kType == DType::kInt8 ? 0 : 2 + (bytes_of(kType) == 2) * sizeof...(kMnMajor);
  static constexpr bool kValues[4] = {true, true, kMnMajor...};
#define FMHA_IMMEDIATE(i) i < kCount ? ',' : ' ', i < kCount ? '0' + kValues[i] : ' '
  static constexpr char kText[] = {FMHA_IMMEDIATE(0), FMHA_IMMEDIATE(1), FMHA_IMMEDIATE(2), FMHA_IMMEDIATE(3),
                                   0};
};

// d = a * b, or d += a * b. `a` is a descriptor or four registers. In an MN-major operand, K runs down the
// rows.
template <int kN>
struct Wgmma;

// An asm statement must spell out each operand's number, so the preprocessor builds one for each width.
// NUMBERS_w are the eight that follow width w's accumulators: its inputs, and the next width's last
// accumulators.
// clang-format off
#define FMHA_NUMBERS_16 8, 9, 10, 11, 12, 13, 14, 15
#define FMHA_NUMBERS_32 16, 17, 18, 19, 20, 21, 22, 23
#define FMHA_NUMBERS_48 24, 25, 26, 27, 28, 29, 30, 31
#define FMHA_NUMBERS_64 32, 33, 34, 35, 36, 37, 38, 39
#define FMHA_NUMBERS_80 40, 41, 42, 43, 44, 45, 46, 47
#define FMHA_NUMBERS_96 48, 49, 50, 51, 52, 53, 54, 55
#define FMHA_NUMBERS_112 56, 57, 58, 59, 60, 61, 62, 63
#define FMHA_NUMBERS_128 64, 65, 66, 67, 68, 69, 70, 71
#define FMHA_NUMBERS_144 72, 73, 74, 75, 76, 77, 78, 79
#define FMHA_NUMBERS_160 80, 81, 82, 83, 84, 85, 86, 87
#define FMHA_NUMBERS_176 88, 89, 90, 91, 92, 93, 94, 95
#define FMHA_NUMBERS_192 96, 97, 98, 99, 100, 101, 102, 103
#define FMHA_NUMBERS_208 104, 105, 106, 107, 108, 109, 110, 111
#define FMHA_NUMBERS_224 112, 113, 114, 115, 116, 117, 118, 119
#define FMHA_NUMBERS_240 120, 121, 122, 123, 124, 125, 126, 127
#define FMHA_NUMBERS_256 128, 129, 130, 131, 132, 133, 134, 135

#define FMHA_APPLY(M, ...) M(__VA_ARGS__)
#define FMHA_EACH_OF(F, a, b, c, d, e, f, g, h) F(a) F(b) F(c) F(d) F(e) F(f) F(g) F(h)
#define FMHA_EACH(F, numbers) FMHA_EACH_OF(F, numbers)
#define FMHA_ACCUMULATORS_16(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define FMHA_ACCUMULATORS_32(F) FMHA_ACCUMULATORS_16(F) FMHA_EACH(F, FMHA_NUMBERS_16)
#define FMHA_ACCUMULATORS_48(F) FMHA_ACCUMULATORS_32(F) FMHA_EACH(F, FMHA_NUMBERS_32)
#define FMHA_ACCUMULATORS_64(F) FMHA_ACCUMULATORS_48(F) FMHA_EACH(F, FMHA_NUMBERS_48)
#define FMHA_ACCUMULATORS_80(F) FMHA_ACCUMULATORS_64(F) FMHA_EACH(F, FMHA_NUMBERS_64)
#define FMHA_ACCUMULATORS_96(F) FMHA_ACCUMULATORS_80(F) FMHA_EACH(F, FMHA_NUMBERS_80)
#define FMHA_ACCUMULATORS_112(F) FMHA_ACCUMULATORS_96(F) FMHA_EACH(F, FMHA_NUMBERS_96)
#define FMHA_ACCUMULATORS_128(F) FMHA_ACCUMULATORS_112(F) FMHA_EACH(F, FMHA_NUMBERS_112)
#define FMHA_ACCUMULATORS_144(F) FMHA_ACCUMULATORS_128(F) FMHA_EACH(F, FMHA_NUMBERS_128)
#define FMHA_ACCUMULATORS_160(F) FMHA_ACCUMULATORS_144(F) FMHA_EACH(F, FMHA_NUMBERS_144)
#define FMHA_ACCUMULATORS_176(F) FMHA_ACCUMULATORS_160(F) FMHA_EACH(F, FMHA_NUMBERS_160)
#define FMHA_ACCUMULATORS_192(F) FMHA_ACCUMULATORS_176(F) FMHA_EACH(F, FMHA_NUMBERS_176)
#define FMHA_ACCUMULATORS_208(F) FMHA_ACCUMULATORS_192(F) FMHA_EACH(F, FMHA_NUMBERS_192)
#define FMHA_ACCUMULATORS_224(F) FMHA_ACCUMULATORS_208(F) FMHA_EACH(F, FMHA_NUMBERS_208)
#define FMHA_ACCUMULATORS_240(F) FMHA_ACCUMULATORS_224(F) FMHA_EACH(F, FMHA_NUMBERS_224)
#define FMHA_ACCUMULATORS_256(F) FMHA_ACCUMULATORS_240(F) FMHA_EACH(F, FMHA_NUMBERS_240)

#define FMHA_TEXT(i) ", %" #i
#define FMHA_FLOAT_SUM(i) , "+f"(d[i])
#define FMHA_INT_SUM(i) , "+r"(d[i])
#define FMHA_ASM(width, first, OTHER, types, immediates, add, inputs, ...)                            \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #add ", 0; "                                     \
               "wgmma.mma_async.sync.aligned.m64n" #width "%" #types                                  \
               " {%0" FMHA_ACCUMULATORS_##width(FMHA_TEXT) "}, " inputs ", add %" #immediates ";}"    \
               : first(d[0]) FMHA_ACCUMULATORS_##width(OTHER)                                         \
               : "C"(WgmmaTypes<kA, kB>::kText), "C"(Immediates::kText), __VA_ARGS__)
#define FMHA_TYPED_ASM(width, ...)                                                                    \
  if constexpr (kA == DType::kInt8) FMHA_ASM(width, "+r", FMHA_INT_SUM, __VA_ARGS__);                 \
  else FMHA_ASM(width, "+f", FMHA_FLOAT_SUM, __VA_ARGS__)
#define FMHA_DEFINE(width, i0, i1, i2, i3, i4, i5, i6, i7)                                            \
  template <>                                                                                         \
  struct Wgmma<width> {                                                                               \
    template <DType kA, DType kB, bool kMnMajorA, bool kMnMajorB>                                     \
    static FMHA_DEVICE void run(AccumOf<kA>* d, u64 a, u64 b, bool add) {                             \
      using Immediates = WgmmaImmediates<kA, kMnMajorA, kMnMajorB>;                                   \
      FMHA_TYPED_ASM(width, i0, i1, i2, "%" #i3 ", %" #i4, "r"(int(add)), "l"(a), "l"(b));            \
    }                                                                                                 \
    template <DType kA, DType kB, bool kMnMajorB>                                                     \
    static FMHA_DEVICE void run(AccumOf<kA>* d, const u32* a, u64 b, bool add) {                      \
      using Immediates = WgmmaImmediates<kA, kMnMajorB>;                                              \
      FMHA_TYPED_ASM(width, i0, i1, i2, "{%" #i3 ", %" #i4 ", %" #i5 ", %" #i6 "}, %" #i7,            \
                     "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));              \
    }                                                                                                 \
  };
#define FMHA_WIDTH(width) FMHA_APPLY(FMHA_DEFINE, width, FMHA_NUMBERS_##width)

FMHA_WIDTH(16) FMHA_WIDTH(32) FMHA_WIDTH(48) FMHA_WIDTH(64)
FMHA_WIDTH(80) FMHA_WIDTH(96) FMHA_WIDTH(112) FMHA_WIDTH(128)
FMHA_WIDTH(144) FMHA_WIDTH(160) FMHA_WIDTH(176) FMHA_WIDTH(192)
FMHA_WIDTH(208) FMHA_WIDTH(224) FMHA_WIDTH(240) FMHA_WIDTH(256)
// clang-format on

}  // namespace fmha::ptx
