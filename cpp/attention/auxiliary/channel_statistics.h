// Estimates each channel's mean and spread in the queries and keys of a key head, from a sample of rows. Any
// estimate gives the right scores, and a good one makes their rounding to int8 finer.
#pragma once

#include "attention/params/int8_scores.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

template <Int8Config kConfig>
class FindChannelStatistics {
  static constexpr int kColumns = kConfig.columns(), kRun = 8;  // A lane has a run of columns.
  static constexpr int kSideWarps = kConfig.kSamplingWarps / 2, kSamples = kSideWarps * kConfig.kWarpSamples;
  // A channel that is flat in the sample may not be so elsewhere. This keeps its balance within 8 times.
  static constexpr float kLeastVariance = 0x1p-12f;

  struct Sums {
    float values[kColumns], squares[kColumns], count;
  };
  static_assert(kConfig.kSamplingWarps * sizeof(Sums) == kConfig.sampling_shared_bytes());

  struct Moments {
    float mean[kRun], variance[kRun];
  };

 public:
  using Params = Int8Params;

  static FMHA_DEVICE void run(const Params& params) {
    Sums* sums = reinterpret_cast<Sums*>(ptx::dynamic_shared());
    const int warp = ptx::warp_index();
    sample(params, warp >= kSideWarps, warp % kSideWarps, sums[warp]);
    ptx::sync_block();
    if (warp > 0) return;
    const Moments queries = moments_of(sums), keys = moments_of(sums + kSideWarps);
    if (column() >= kConfig.channels()) return;
    ChannelStatistics* own = params.statistics + i64(ptx::block_index()) * kConfig.channels();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // It gives the channel the same spread on both sides.
      const float balance = sqrtf(sqrtf(keys.variance[i] / queries.variance[i]));
      own[kConfig.place_of(column() + i)] = {queries.mean[i], keys.mean[i], balance, 1 / balance};
    }
  }

 private:
  static FMHA_DEVICE int column() { return ptx::lane() * kRun; }

  static FMHA_DEVICE void sample(const Params& params, bool of_keys, int warp, Sums& sums) {
    const Int8Side& side = of_keys ? params.keys : params.queries;
    const int batch = ptx::block_index() / params.keys.heads, group = side.heads / params.keys.heads,
              first_head = ptx::block_index() % params.keys.heads * group;
    const int length = params.length<kConfig>(batch, of_keys);
    Vector<u32, kRun / 2> runs[kConfig.kWarpSamples] = {};
#pragma unroll
    for (int i = 0; i < kConfig.kWarpSamples; ++i) {
      const int index = warp * kConfig.kWarpSamples + i;
      const GlobalRows<const u16, kConfig.head_dim> rows(
          side.source, side.extents, batch, int(i64(index) * length / kSamples), first_head + index % group);
      if (length > 0 && column() < kConfig.head_dim)
        runs[i] = load_operand(reinterpret_cast<const Vector<u32, kRun / 2>*>(rows.at(0) + column()));
    }
    float values[kRun] = {}, squares[kRun] = {}, count = 0;
#pragma unroll
    for (const auto& run : runs) {
      float x[kRun], square = 0;
      read_floats<kConfig.dtype, kRun>(x, &run);
#pragma unroll
      for (const float value : x) square += value * value;
      // A row of zeros is padding. Neither NaN nor a sum that overflows may reach the other rows.
      if (!ptx::any_lane(square > 0) || ptx::any_lane(!(square < 0x1p112f))) continue;
      ++count;
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] += x[i], squares[i] += x[i] * x[i];
    }
    if (ptx::lane() == 0) sums.count = count;
    if (column() >= kColumns) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      sums.values[column() + i] = values[i], sums.squares[column() + i] = squares[i];
  }

  // The variances are relative to their mean.
  static FMHA_DEVICE Moments moments_of(const Sums* of_warps) {
    Moments found{};
    float count = 0, total = 0;
#pragma unroll
    for (int warp = 0; warp < kSideWarps; ++warp) {
      count += of_warps[warp].count;
#pragma unroll
      for (int i = 0; i < kRun && column() < kColumns; ++i) {
        found.mean[i] += of_warps[warp].values[column() + i];
        found.variance[i] += of_warps[warp].squares[column() + i];
      }
    }
    const float share = 1 / fmaxf(count, 1);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      found.mean[i] *= share;
      total += found.variance[i] = fmaxf(found.variance[i] * share - found.mean[i] * found.mean[i], 0);
    }
    total = fmaxf(warp_sum(total), 0x1p-100f);
#pragma unroll
    for (float& variance : found.variance) variance = variance / total * kConfig.head_dim + kLeastVariance;
    return found;
  }
};

}  // namespace fmha
