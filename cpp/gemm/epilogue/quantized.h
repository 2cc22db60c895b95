// The quantized matmul's epilogue: adds the bias to the float32 accumulators, rounds once, and stores.
#pragma once

#include "gemm/codecs/decode.h"
#include "gemm/epilogue/exact_fallback.h"

namespace fmha {

// The fixed order makes split-K deterministic.
template <int kUnrolled = 8, class Read>
FMHA_DEVICE AccumVector sum_in_order(int count, Read read) {
  AccumVector total = read(0);
#pragma unroll kUnrolled
  for (int i = 1; i < count; ++i) {
    const AccumVector next = read(i);
#pragma unroll
    for (int j = 0; j < 4; ++j) total.x[j] += next.x[j];
  }
  return total;
}

template <int kM>
FMHA_DEVICE AccumVector patch_of(const Accumulator<kM>& acc, int i) {
  return {acc.x[4 * i], acc.x[4 * i + 1], acc.x[4 * i + 2], acc.x[4 * i + 3]};
}

// Where in y a thread's first AccumVector starts. Each further one is a patch lower.
struct LaneCells {
  int m, n;
};

// For a warp that starts at `first_n` in the tile.
FMHA_DEVICE LaneCells lane_cells(const QuantizedTile& tile, int first_n) {
  return {tile.rows.begin + fragment::column(ptx::lane(), 0), tile.first_n + first_n + lane_n(0)};
}

// Construct it before the main loop, to prefetch the bias.
template <QuantizedTiling kTiling>
class QuantizedEpilogue {
  static constexpr DType kType = kTiling.dtype;
  static constexpr float kGain = kTiling.gain();

 public:
  FMHA_DEVICE QuantizedEpilogue(const QuantizedJob& job, const QuantizedTile& tile, LaneCells cells)
      : job_(job), tile_(tile), cells_(cells) {
    if (!job.bias || tile.k == 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i64 at =
          i64(job.bias_batches.at<kTiling.batch_runs>(tile.batch)) * job.n + least(cells.n + i, job.n - 1);
      bias_[i] = job.bias_dtype == DType::kFloat32 ? load_operand(static_cast<const u32*>(job.bias) + at)
                                                   : load_operand(static_cast<const u16*>(job.bias) + at);
    }
  }

  // Stores `total(i)` for each of the thread's kCount vectors that it `owns(i)`, after `ready()`. A weight
  // that overflowed 16 bits leaves an accumulator that is not finite, which is then recomputed.
  template <int kCount, class Owns, class Total, class... Ready>
  FMHA_DEVICE void finish(Owns owns, Total total, Ready... ready) const {
    const int rows = cells_.n < job_.n ? tile_.rows.end - cells_.m : 0;
    const float bias[] = {widened_bias(0), widened_bias(1)};
    u16* first = job_.y + (i64(tile_.y_batch) * job_.m + cells_.m) * job_.n + cells_.n;
    u16* to = first;
    u32 not_finite[2] = {};  // A bit for each vector's first row, and for its second.
    (ready(), ...);
#pragma unroll
    for (int i = 0; i < kCount; ++i, to += i64(kPatchM) * job_.n) {
      if (!owns(i)) continue;
      const AccumVector acc = total(i);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool exists = i * kPatchM + j < rows;
        const float left = acc.x[j], right = acc.x[2 + j];
        const u32 pair = finished(left, right, bias);
        if (exists) store(to + j * job_.n, pair);
        not_finite[j] |= u32(exists & !is_finite(fabsf(left) + fabsf(right))) << i;
      }
    }
    if constexpr (!kTiling.is_8bit()) {  // In 8 bits no weight overflows.
      if ((not_finite[0] | not_finite[1]) == 0) return;
#pragma unroll 1
      for (int cell = 0; cell < kCount * 4; ++cell) {
        const int i = cell / 4, j = cell / 2 % 2, row = i * kPatchM + j, column = cell % 2;
        if (((j ? not_finite[1] : not_finite[0]) >> i & 1) && cells_.n + column < job_.n)
          recompute(first[i64(row) * job_.n + column], cells_.m + row, cells_.n + column,
                    column ? bias[1] : bias[0]);
      }
    }
  }

 private:
  static FMHA_DEVICE u32 finished(float left, float right, const float (&bias)[2]) {
    // A plain sum can fuse with Rescaling's last product.
    if constexpr (kTiling.is_8bit()) return ptx::pack<kType>(left + bias[0], right + bias[1]);
    return ptx::pack<kType>(fmaf(left, 1 / kGain, bias[0]), fmaf(right, 1 / kGain, bias[1]));
  }

  FMHA_DEVICE void store(u16* to, u32 pair) const {
    if constexpr (kTiling.odd_n) {
      to[0] = pair;
      if (cells_.n + 1 < job_.n) to[1] = pair >> 16;
    } else {
      *reinterpret_cast<u32*>(to) = pair;
    }
  }

  FMHA_DEVICE void recompute(u16& stored, int m, int n, float bias) const {
    const ExactFallback<kTiling> exact(job_, tile_.batch, m);
    if (!is_finite(ptx::unpack<kType>(stored, 0)) && exact.row_is_finite())
      stored = ptx::pack<kType>(exact.dot(n) + bias, 0);
  }

  FMHA_DEVICE float widened_bias(int column) const {
    const u32 bits = bias_[column];
    if (job_.bias_dtype == DType::kFloat16) return ptx::unpack<DType::kFloat16>(bits, 0);
    return ptx::from_bits(job_.bias_dtype == DType::kFloat32 ? bits : bits << 16);
  }

  const QuantizedJob& job_;
  QuantizedTile tile_;
  LaneCells cells_;
  u32 bias_[2] = {};
};

}  // namespace fmha
