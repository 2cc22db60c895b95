// What the 8-bit matmul's first kernel leaves in scratch memory for its second; see
// docs/internals/8-bit-matmul.md.
#pragma once

#include "base/base.h"

namespace fmha {

// A rounded value of x stands for `(code - zero_point) * scale`. The scale is NaN if the row is not finite.
struct alignas(8) RowScale {
  float scale;
  int zero_point;
};

struct RoundedOperands {
  // The order along K changes within a run of so many values; see RoundOperands.
  static constexpr int kRunColumns = 16;
  static constexpr int kWarpOutputs = 16;  // A warp finds the scales of so many.
  // The arrays are padded, so that a tile needs no bounds along these.
  static constexpr int kMultipleN = 256, kMultipleK = 128;
  // An int32 holds any sum of so many products of a code, less its zero point, and a weight.
  static constexpr int kMostK = 1 << 16;

  char* x;
  RowScale* rows;
  float* columns;  // For int8. Each weight has a row of its outputs' scales, and then one of their inverses.
  int weights;     // Or zero without `columns`.

  static FMHA_CONSTEXPR int padded_n(int n) { return round_up(n, kMultipleN); }
  static FMHA_CONSTEXPR int padded_k(int k) { return round_up(k, kMultipleK); }
  FMHA_CONSTEXPR float* scales_of(int weight, int n) const { return columns + 2ll * weight * padded_n(n); }
  FMHA_CONSTEXPR float* inverses_of(int weight, int n) const { return scales_of(weight, n) + padded_n(n); }
};

}  // namespace fmha
