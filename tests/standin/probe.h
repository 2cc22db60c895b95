// A kernel that uses each primitive of the warp family once, so that the stand-in can be compared with a GPU.
#pragma once

#include "ptx/math.h"
#include "ptx/memory.h"
#include "ptx/mma.h"

namespace fmha {

// tests/tooling/test_standin.py reads the names of the results from the comments that end in a colon.
class Probe {
 public:
  static constexpr int kThreads = 64, kWords = 8;
  struct alignas(16) Words {
    u32 x[kWords];
  };

  // For each block and thread. The operands of products are small integers, so that any order of sum is
  // exact.
  struct Input {
    Words bits, float16, bfloat16, float32;
    float special[kWords];
  };

  struct Params {
    const Input* inputs;
    Words* results;  // [result][block][thread], zero at first.
  };

  static FMHA_DEVICE void run(const Params& params) {
    const int thread = ptx::block_index() * kThreads + ptx::thread_index();
    Probe probe(params.inputs[thread], params.results + thread);
    ptx::let_next_kernel_start(), ptx::wait_for_previous_kernel();  // Alone, a kernel passes both.
    ptx::sleep(1), ptx::wait_for_count(params.results->x, 0);
    probe.threads();
    probe.math();
    probe.memory();
    probe.products();
  }

 private:
  FMHA_DEVICE Probe(const Input& input, Words* result) : in_(input), result_(result) {}

  template <class T = u32>
  FMHA_DEVICE T* next() {
    T* words = reinterpret_cast<T*>(result_);
    result_ += ptx::block_count() * kThreads;
    return words;
  }

  template <class F>
  FMHA_DEVICE void each_special(F f) {
    auto* out = next<decltype(f(0))>();
    for (int i = 0; i < kWords; ++i) out[i] = f(i);
  }

  FMHA_DEVICE void threads() {
    const u32* bits = in_.bits.x;
    u32* out = next();  // place:
    out[0] = ptx::lane(), out[1] = ptx::warp_index(), out[2] = ptx::uniform(bits[0]);
    out = next();  // exchanges:
    out[0] = ptx::shuffle_xor(bits[0], 5), out[1] = ptx::shuffle(bits[0], bits[1] % 32);
    out[2] = ptx::any_lane(bits[0] % 64 == 0), out[3] = ptx::transpose_8x8(bits[0]);
    out[4] = ptx::ballot(bits[0] % 3 == 0);
  }

  // The noise in the fraction makes the result need rounding.
  template <DType kType>
  FMHA_DEVICE u32 multiply_add(const Words& pairs, int i) const {
    return ptx::multiply_add<kType>(pairs.x[i] | (in_.bits.x[i] & 0x1f001f), pairs.x[i ^ 1], pairs.x[i ^ 2]);
  }

  template <DType kType>
  FMHA_DEVICE u32 pack_bytes(int i) const {
    return ptx::pack_bytes<kType>(in_.special[i], in_.special[i ^ 1], in_.special[i ^ 2], in_.special[i ^ 3]);
  }

  FMHA_DEVICE void math() {
    const float* x = in_.special;
    each_special([&](int i) { return ptx::exp2(x[i]); });                 // approximate exp2:
    each_special([&](int i) { return ptx::log2(x[i]); });                 // approximate log2:
    each_special([&](int i) { return ptx::reciprocal(x[i]); });           // approximate reciprocal:
    each_special([&](int i) { return ptx::tanh_approx(x[i]); });          // rough tanh:
    each_special([&](int i) { return ptx::mul_rn(x[i], 0.1f) - x[i]; });  // float product:
    each_special(
        [&](int i) { return i ? ptx::from_bits(in_.bits.x[i]) : ptx::infinity(); });   // float from bits:
    each_special([&](int i) { return ptx::to_bits(x[i]); });                           // bits of a float:
    each_special([&](int i) { return ptx::round_to_tf32(x[i]); });                     // float to tf32:
    each_special([&](int i) { return ptx::pack<DType::kFloat16>(x[i], x[i ^ 1]); });   // pack float16:
    each_special([&](int i) { return ptx::pack<DType::kBFloat16>(x[i], x[i ^ 1]); });  // pack bfloat16:
    each_special(
        [&](int i) { return ptx::unpack<DType::kFloat16>(in_.bits.x[i], i % 2); });  // float from float16:
    each_special(
        [&](int i) { return ptx::unpack<DType::kBFloat16>(in_.bits.x[i], i % 2); });  // float from bfloat16:
    each_special([&](int i) { return pack_bytes<DType::kInt8>(i); });                 // pack int8:
    each_special([&](int i) { return pack_bytes<DType::kFloat8E4M3>(i); });           // pack e4m3:
    const u32* bits = in_.bits.x;
    each_special([&](int i) { return ptx::pick_halves(bits[i], i % 2, bits[i ^ 1], i / 4); });  // halves:
    each_special([&](int i) { return u32(ptx::half_of(bits[i], i % 2)); });                     // a half:
    each_special([&](int i) {
      return ptx::unpack<DType::kFloat16>(ptx::e4m3_to_float16(bits[i]), i % 2);
    });  // float from e4m3:
    each_special(
        [&](int i) { return ptx::byte_perm(bits[i], bits[i ^ 1], bits[i ^ 2] & 0xffff); });  // pick bytes:
    each_special(
        [&](int i) { return ptx::scaled_byte(bits[i], i % 4, 128 + i, bits[i ^ 1]); });  // scaled byte:
    each_special(
        [&](int i) { return multiply_add<DType::kFloat16>(in_.float16, i); });  // multiply-add float16:
    each_special(
        [&](int i) { return multiply_add<DType::kBFloat16>(in_.bfloat16, i); });  // multiply-add bfloat16:
  }

  FMHA_DEVICE void memory() {
    Words* shared = reinterpret_cast<Words*>(ptx::dynamic_shared());
    const int thread = ptx::thread_index();
    const u32* bits = in_.bits.x;
    shared[thread] = in_.float32;
    ptx::sync_warp();
    *next<Words>() = shared[thread ^ 1];  // within a warp:
    ptx::sync_warp();

    u32* own = shared[thread].x;
    ptx::cp_async<16>(own, bits, bits[0] % 4), ptx::cp_async<8>(own + 4, bits + 2, bits[1] % 4);
    ptx::cp_async_commit_and_wait<1>();
    ptx::cp_async<4>(own + 6, bits + 7, bits[2] % 4);
    ptx::cp_async_commit_and_wait<1>();
    *next() = own[0];  // the older batch of copies:
    ptx::cp_async_commit_and_wait();
    ptx::sync_block();
    *next<Words>() = shared[kThreads - 1 - thread];  // copies:

    u32* out = next();  // matrices:
    ptx::ldmatrix(out, shared + bits[3] % kThreads);
    ptx::ldmatrix<true>(out + 4, shared + bits[4] % kThreads, 16);

    *next() = ptx::load_word(shared + bits[5] % kThreads, 12);  // a word:

    float* sums = reinterpret_cast<float*>(next<Words>() - thread % 4);  // atomic sums:
    const float* terms = reinterpret_cast<const float*>(in_.float32.x);
    ptx::atomic_add<4>(sums, terms), ptx::atomic_add<1>(sums + 4, terms + 4);
    ptx::prefetch(terms), ptx::atomic_add<2>(sums + 6, terms + 6);
  }

  FMHA_DEVICE void products() {
    const auto product = [&](auto instruction, const Words& operands) {
      float d[kWords];
      for (int i = 0; i < kWords; ++i) d[i] = ptx::from_bits(in_.float32.x[i]);
      instruction(d, operands.x, operands.x + 4);
      each_special([&](int i) { return d[i]; });
    };
    Words blurred = in_.float32;  // With noise in the bits that TF32 ignores.
    for (int i = 0; i < kWords; ++i) blurred.x[i] |= in_.bits.x[i] & 0x1fff;
    using D = float*;
    using R = const u32*;
    product([](D d, R a, R b) { ptx::mma_16x8x16<DType::kFloat16>(d, a, b); },
            in_.float16);  // float m16n8k16 f16:
    product([](D d, R a, R b) { ptx::mma_16x8x16<DType::kBFloat16>(d, a, b); },
            in_.bfloat16);                                                      // float m16n8k16 bf16:
    product([](D d, R a, R b) { ptx::mma_16x8x8_tf32(d, a, b); }, blurred);     // float m16n8k8 tf32:
    product([](D d, R a, R b) { ptx::mma_16x8x8_f16(d, a, b); }, in_.float16);  // float m16n8k8 f16:
    product([](D d, R a, R b) { ptx::mma_8x8x4_f16<false>(d, a, b); },
            in_.float16);  // float m8n8k4 by columns:
    product([](D d, R a, R b) { ptx::mma_8x8x4_f16<true>(d, a, b); }, in_.float16);  // float m8n8k4 by rows:

    const u32* bits = in_.bits.x;
    int whole[] = {int(bits[6]), int(bits[7]), 0, -1};
    ptx::mma_16x8x32_i8(whole, bits, bits + 4);
    each_special([&](int i) { return whole[i % 4]; });                                  // m16n8k32 int8:
    each_special([&](int i) { return ptx::dp4a(bits[i], bits[i ^ 1], bits[i ^ 2]); });  // byte products:
    double wide[kWords], sums[] = {1, 2, 3, 4};
    for (int i = 0; i < kWords; ++i) wide[i] = ptx::from_bits(in_.float32.x[i]);
    ptx::mma_16x8x8_f64(sums, wide, wide + 4);
    each_special([&](int i) { return float(sums[i % 4]); });  // float m16n8k8 f64:
  }

  const Input& in_;
  Words* result_;
};

}  // namespace fmha
