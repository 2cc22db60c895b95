// Turns a warp's block of Q K^T from int8 codes into what Q and K themselves would give.
#pragma once

#include "attention/params/int8_scores.h"
#include "tile/registers.h"

namespace fmha {

// With other operands, Q K^T is that already.
template <class Frag, bool kInt8>
class Dequantizer {
 public:
  FMHA_DEVICE Dequantizer(const Int8Side& queries, const Frag& frag) {
#pragma unroll
    for (int half = 0; kInt8 && half < 2; ++half)
      rows_[half] = queries.terms_of(frag.batch, frag.head(half))[frag.clamped_row(half)];
  }

  // `keys.terms` are the block's.
  template <class Products, class Keys>
  FMHA_DEVICE decltype(auto) operator()(Products& acc, const Keys& keys) const {
    if constexpr (kInt8) {
      typename Frag::Scores scores;
#pragma unroll
      for (int slot = 0; slot < Frag::kColumns / 4; slot += 2) {
        const auto two =
            *reinterpret_cast<const Vector<RowTerms, 2>*>(keys.terms + fragment::column(ptx::lane(), slot));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const RowTerms query = rows_[i / 2], key = two.x[i % 2];
          const int element = fragment::element(i / 2, slot + i % 2);
          scores.x[element] =
              fmaf(fmaf(float(acc.x[element]), query.scale, key.addend), key.scale, query.addend);
        }
      }
      return scores;
    } else {
      return acc;
    }
  }

 private:
  RowTerms rows_[2];
};

}  // namespace fmha
