// Q K^T from int8 codes, at no cost to the softmax; docs/internals/8-bit-attention.md explains it.
#pragma once

#include "attention/params/int8_scores.h"
#include "attention/softmax/softmax.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

template <int kRows, int kColumns>
struct Int8KeyTile : SharedTile<DType::kInt8, kRows, kColumns> {
  KeyTerms terms[kRows];
};

// A warp's 16 queries. The integer MMAs add to the bits of floats near kIntegerOrigin, so that their results
// need no conversion.
template <class Frag>
class Int8Scores {
  using Scores = typename Frag::Scores;

 public:
  FMHA_DEVICE void load_terms(const Int8Side& queries, const Frag& frag) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half] = queries.terms_of<QueryTerms>(frag.batch, frag.head(half))[frag.clamped_row(half)];
  }

  // Starts one bfloat16 MMA, which gives each cell the origin and its key's addend.
  FMHA_DEVICE void start_origins(Scores& acc_S, const KeyTerms* keys) {
    constexpr u32 kOne = 0x3f80;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 high = ptx::to_bits(rows_[half].inverse_scale), pair = ptx::lane() % 4;
      factors_.x[half] = pair == 0   ? high | kOne
                         : pair == 1 ? high | high >> 16
                                     : 0,
      factors_.x[half + 2] = 0;
    }
    fence_operand(factors_);
    ptx::wgmma_fence();
    ptx::Wgmma<Frag::kColumns>::template run<DType::kBFloat16, DType::kBFloat16, false>(
        acc_S.x, factors_.x, ptx::narrow_matrix_descriptor(keys, 0, 8 * sizeof(KeyTerms)), false);
    ptx::wgmma_commit();
  }

  // Waits for that MMA, which has kLater after it, and starts to add the codes' products.
  template <int kLater, class Queries, class Keys>
  FMHA_DEVICE void start_products(Scores& acc_S, const Queries& queries, Keys keys) {
    wait_for_mma<kLater>(acc_S, factors_);
#pragma unroll
    for (int i = 0; i < acc_S.kSize; ++i) bits_.x[i] = ptx::to_bits(acc_S.x[i]);
    fence_operand(bits_);
    start_mma(bits_, queries, keys, true);
  }

  FMHA_DEVICE void finish(Scores& acc_S) {
    wait_for_mma<0>(bits_);
#pragma unroll
    for (int i = 0; i < acc_S.kSize; ++i) acc_S.x[i] = ptx::from_bits(bits_.x[i]);
  }

  // From those floats to Q K^T.
  FMHA_DEVICE ScoreMap map(const KeyTerms* keys) const {
    const float of_keys = ptx::unpack<DType::kBFloat16>(keys[fragment::column(ptx::lane(), 0)].scale, 0);
    ScoreMap found;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      found.scale[half] = of_keys * ptx::reciprocal(rows_[half].inverse_scale);
      found.offset[half] = fmaf(found.scale[half], -kIntegerOrigin, rows_[half].addend);
    }
    return found;
  }

 private:
  QueryTerms rows_[2];
  RegisterOperand<DType::kBFloat16, 16> factors_;
  Accumulator<Frag::kColumns, int> bits_;
};

}  // namespace fmha
