// The kernel before the 8-bit matmul: rounds each row of x, and for int8 finds the scales of the outputs.
#pragma once

#include "gemm/codecs/column_scales.h"
#include "tile/staged.h"

namespace fmha {

template <RoundingConfig kConfig>
struct RoundOperands {
  using Params = QuantizedJob;

  static constexpr int kWarps = kConfig.threads / kWarpSize, kRun = RoundedOperands::kRunColumns;
  static constexpr bool kIsInteger = kConfig.mma_dtype == DType::kInt8;
  using Words = Vector<u32, 4>;

  // The scales come first, since their loads are few and slow.
  static FMHA_DEVICE void run(const QuantizedJob& job) {
    ptx::let_next_kernel_start();
    const int each = RoundedOperands::padded_n(job.n) / RoundedOperands::kWarpOutputs;
    const int warps = job.rounded.weights * each, row = ptx::block_index() - ceil_div(warps, kWarps);
    if (row >= 0) return round_row(job, row);
    if constexpr (kIsInteger) {
      const int warp = ptx::block_index() * kWarps + ptx::warp_index(), weight = floor_div(warp, each);
      const RaggedGroups& groups = job.groups;
      if (warp >= warps) return;
      if (groups.sizes && load_operand(groups.sizes + groups.batches.at<kConfig.batch_runs>(weight)) <= 0)
        return;
      find_column_scales<kConfig.format, kConfig.batch_runs>(
          job, weight, (warp - weight * each) * RoundedOperands::kWarpOutputs);
    }
  }

 private:
  // It includes zero. Unless the values are finite, it is not.
  struct Range {
    float low = 0, high = 0;

    FMHA_DEVICE void widen(Range other) { low = fminf(low, other.low), high = fmaxf(high, other.high); }
  };

  static FMHA_DEVICE int column_of(int run) { return (run * kConfig.threads + ptx::thread_index()) * kRun; }

  static FMHA_DEVICE void round_row(const QuantizedJob& job, int row) {
    const u16* from = reinterpret_cast<const u16*>(job.operands.x.data) + i64(row) * job.k;
    Words loaded[kConfig.runs][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kConfig.runs; ++i) {
      const int column = column_of(i / 2) + i % 2 * kRun / 2;
      if (column < job.k) loaded[i / 2][i % 2] = *reinterpret_cast<const Words*>(from + column);
    }
    const auto value = [&](int run, int i) {
      return ptx::unpack<kConfig.dtype>(loaded[run][i / 8].x[i / 2 % 4], i % 2);
    };

    Range own;
    float fault = 0;
#pragma unroll
    for (int i = 0; i < kConfig.runs * kRun; ++i) {
      const float x = value(i / kRun, i % kRun);
      own.widen({x, x}), fault = fmaf(x, 0, fault);
    }
    if (fault != 0) own.high = ptx::infinity();
    const auto [low, high] = over_block(own);

    // With one step to spare, both ends fit int8 wherever zero falls.
    const float step = kIsInteger ? (high / 2 - low / 2) * (1.f / 127) : fmaxf(high, -low) * (1.f / 448);
    const float scale = fmaxf(step, kLeastScale), inverse = 1 / scale;
    const float zero_point = kIsInteger ? -128 - rintf(low * inverse) : 0;
    if (ptx::thread_index() == 0) job.rounded.rows[row] = {fmaf(step, 0, scale), int(zero_point)};

    const int padded = RoundedOperands::padded_k(job.k);
#pragma unroll
    for (int run = 0; run < kConfig.runs; ++run) {
      const auto steps = [&](int i) { return ptx::mul_rn(value(run, i), inverse); };
      Words codes;
      // The order in which Decoder finds the weights.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes.x[i] =
            rounded({steps(2 * i), steps(2 * i + 1), steps(2 * i + 8), steps(2 * i + 9)}, zero_point);
      if (column_of(run) < padded)
        *reinterpret_cast<Words*>(job.rounded.x + i64(row) * padded + column_of(run)) = codes;
    }
  }

  static FMHA_DEVICE u32 rounded(const float (&x)[4], float zero_point) {
    if constexpr (kIsInteger) {
      // Integer conversions are slow. Around this number, float32 counts in ones.
      const auto code = [&](int i) { return ptx::to_bits(x[i] + (0x1.8p23f + zero_point)); };
      return ptx::byte_perm(ptx::byte_perm(code(0), code(1), 0x40), ptx::byte_perm(code(2), code(3), 0x40),
                            0x5410);
    } else {
      return ptx::pack_bytes<kConfig.mma_dtype>(x[0], x[1], x[2], x[3]);
    }
  }

  static FMHA_DEVICE Range over_warp(Range x) {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      x.widen({ptx::shuffle_xor(x.low, bit), ptx::shuffle_xor(x.high, bit)});
    return x;
  }

  static FMHA_DEVICE Range over_block(Range x) {
    x = over_warp(x);
    if constexpr (kWarps == 1) return x;
    Range* of_warps = reinterpret_cast<Range*>(ptx::dynamic_shared());
    const int warp = ptx::warp_index();
    if (ptx::lane() == 0) of_warps[warp] = x;
    ptx::sync_block();
    return over_warp(of_warps[ptx::lane() % kWarps]);
  }
};

}  // namespace fmha
