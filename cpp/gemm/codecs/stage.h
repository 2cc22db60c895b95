// A pipeline stage of the quantized matmul, in shared memory: a tile each of x, codes, scales and offsets.
#pragma once

#include "gemm/params/quantized.h"
#include "tile/registers.h"

namespace fmha {

// Where a stage's codes start in the weight.
struct WeightOrigin {
  int input, output;
};

template <QuantizedTiling kTiling>
struct QuantizedStage {
  static constexpr int kCodes = kTiling.codes_offset(), kScales = kTiling.scales_offset(),
                       kOffsets = kScales + kTiling.scale_box().bytes();
  char bytes[kTiling.stage_bytes()];  // x comes first.

  static FMHA_DEVICE WeightOrigin origin(const QuantizedTile& tile, int k) {
    return kTiling.transposed ? WeightOrigin{tile.first_n, k} : WeightOrigin{k, tile.first_n};
  }

  // Calls `copy<box>(to, matrix, row, column)` for each box of the K tile at `k`.
  template <class Matrix, class Copy>
  FMHA_DEVICE void fill(const QuantizedOperands<Matrix>& from, const QuantizedTile& tile, int k, Copy copy) {
    constexpr Box kX = kTiling.x_box(), kScale = kTiling.scale_box();
    const WeightOrigin at = origin(tile, k);
    const int code_row = floor_div(at.input, kTiling.format.codes_in_byte());
    const int scale_row = floor_div(at.input, kTiling.format.block_size);
    copy.template operator()<kTiling.code_box()>(bytes + kCodes, from.codes, code_row, at.output);
    copy.template operator()<kScale>(bytes + kScales, from.scales, scale_row, at.output);
    if constexpr (kTiling.format.has_offsets)
      copy.template operator()<kScale>(bytes + kOffsets, from.offsets, scale_row, at.output);
#pragma unroll
    for (int slab = 0; slab < kTiling.k / kX.columns; ++slab) {
      copy.template operator()<kX>(bytes + slab * kX.bytes(), from.x, tile.first_m, k + slab * kX.columns);
    }
  }

  // `row` counts bytes, so with 4 bits it is half the input.
  FMHA_DEVICE const char* code(int row, int output) const {
    return bytes + kCodes + row * swizzle::kRowBytes + swizzle::in_row(row, output);
  }

  // Of an even output and the next.
  FMHA_DEVICE Vector<float, 2> scales(int row, int output) const { return read(kScales, row, output); }
  FMHA_DEVICE Vector<float, 2> offsets(int row, int output) const { return read(kOffsets, row, output); }

 private:
  FMHA_DEVICE Vector<float, 2> read(int start, int row, int output) const {
    constexpr Box kBox = kTiling.scale_box();
    Vector<float, 2> pair;
    read_floats<kTiling.format.scale_dtype, 2>(
        pair.x, bytes + start + row * kBox.row_bytes() + output * kBox.value_bytes);
    return pair;
  }
};

}  // namespace fmha
