// A pipeline stage of the quantized matmul, in shared memory: a tile each of x, codes, scales and extras.
#pragma once

#include "gemm/codecs/formats.h"
#include "gemm/params/quantized.h"

namespace fmha {

// Where a stage's codes start in the weight.
struct WeightOrigin {
  int input, output;
};

template <QuantizedTiling kTiling>
struct QuantizedStage {
  static constexpr int kCodes = kTiling.codes_offset(), kScales = kTiling.scales_offset(),
                       kExtras = kTiling.extras_offset(), kOutputs = kTiling.outputs(), kM = kTiling.m,
                       kInverses = kTiling.inverses_offset();
  static constexpr bool kAsymmetric = kTiling.format.is_asymmetric();
  char bytes[kTiling.stage_bytes()];  // x comes first.

  static FMHA_DEVICE WeightOrigin origin(const QuantizedTile& tile, int k) {
    return kTiling.transposed ? WeightOrigin{tile.first_n, k} : WeightOrigin{k, tile.first_n};
  }

  // Along M.
  static FMHA_DEVICE int x_boxes(const QuantizedTile& tile) {
    return kTiling.halves && tile.rows.size() > kM / 2 ? 2 : 1;
  }

  // Calls `copy<box>(to, matrix, row, column)` for each of the weight's boxes in the K tile at `k`.
  template <class Matrix, class Copy>
  FMHA_DEVICE void fill_weight(const QuantizedOperands<Matrix>& from, const QuantizedTile& tile, int k,
                               Copy copy) {
    const WeightOrigin at = origin(tile, k);
    const int code_row = floor_div(at.input, kTiling.format.codes_in_byte());
    const int scale_row = floor_div(at.input, kTiling.format.block_size);
    copy.template operator()<kTiling.code_box()>(bytes + kCodes, from.codes, code_row, at.output);
    copy.template operator()<kTiling.scale_box()>(bytes + kScales, from.scales, scale_row, at.output);
    if constexpr (kTiling.format.extra_bytes() > 0)
      copy.template operator()<kTiling.extra_box()>(bytes + kExtras, from.extras, kAsymmetric ? scale_row : 0,
                                                    at.output);
  }

  // The same, for x's boxes, or for this block's share of them.
  template <class Matrix, class Copy>
  FMHA_DEVICE void fill_x(const Matrix& x, const QuantizedTile& tile, int k, Copy copy) {
    constexpr Box kX = kTiling.x_box();
#pragma unroll
    for (int slab = 0; slab < kTiling.k / kX.columns; ++slab) {
      const auto copy_x = [&](int row) {
        copy.template operator()<kX>(bytes + swizzle::offset(kM, row, slab * kX.columns, kX.value_bytes), x,
                                     tile.rows.begin + row, k + slab * kX.columns);
      };
      if constexpr (kTiling.paired) {
        if (const int own = ptx::block_index() & 1; own < x_boxes(tile)) copy_x(own * kX.rows);
      } else {
        copy_x(0);
        if (x_boxes(tile) == 2) copy_x(kX.rows);
      }
    }
  }

  FMHA_DEVICE const char* codes() const { return bytes + kCodes; }

  // Of an even output and the next. Weights that are rounded to int8 count in steps of their outputs' scales.
  FMHA_DEVICE Affine affine(int row, int output) const {
    constexpr int kScaleBytes = kTiling.scale_box().value_bytes, kExtraBytes = kTiling.format.extra_bytes();
    Affine found =
        affine_at<kTiling.format>(bytes + kScales + (row * kOutputs + output) * kScaleBytes,
                                  bytes + kExtras + (kAsymmetric * row * kOutputs + output) * kExtraBytes,
                                  [](auto* from) { return *from; });
    if constexpr (kTiling.rounds_weights()) {
      const auto inverses = *reinterpret_cast<const FloatPair*>(bytes + kInverses + output * sizeof(float));
#pragma unroll
      for (int i = 0; i < 2; ++i) found.scales.x[i] *= inverses.x[i], found.offsets.x[i] *= inverses.x[i];
    }
    return found;
  }
};

}  // namespace fmha
