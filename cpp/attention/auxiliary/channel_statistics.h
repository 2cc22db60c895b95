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
  // A row whose square is more times the sample's geometric mean would take the range from all the others.
  static constexpr float kOutlier = 16;

  struct Sums {
    float values[kColumns], squares[kColumns], count;
    float logarithms, candidates;  // Of the rows' squares, outliers included.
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
    const bool of_keys = warp >= kSideWarps;
    sample(params, of_keys, warp % kSideWarps, sums + of_keys * kSideWarps);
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

  // The row of a sample, evenly spaced among those that are used, or -1 if none is.
  static FMHA_DEVICE int row_of(int index, const int* used, int length) {
    const int total = used && length > 0 ? load_operand(used + length - 1) : length;
    if (total <= 0) return -1;
    const int rank = int(i64(index) * total / kSamples);
    int low = rank, high = rank + length - total;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (load_operand(used + middle) > rank) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return least(low, length - 1);
  }

  static FMHA_DEVICE void sample(const Params& params, bool of_keys, int warp, Sums* of_warps) {
    const Int8Side& side = of_keys ? params.keys : params.queries;
    const int batch = ptx::block_index() / params.keys.heads, group = side.heads / params.keys.heads,
              first_head = ptx::block_index() % params.keys.heads * group,
              first = warp * kConfig.kWarpSamples;
    const int own_row = row_of(first + ptx::lane() % kConfig.kWarpSamples, side.used_of(ptx::block_index()),
                               params.length<kConfig>(batch, of_keys));
    Vector<u32, kRun / 2> runs[kConfig.kWarpSamples] = {};
#pragma unroll
    for (int i = 0; i < kConfig.kWarpSamples; ++i) {
      const int row = ptx::shuffle(own_row, i);
      const GlobalRows<const u16, kConfig.head_dim> rows(side.source, side.extents, batch, greatest(row, 0),
                                                         first_head + (first + i) % group);
      if (row >= 0 && column() < kConfig.head_dim)
        runs[i] = load_operand(reinterpret_cast<const Vector<u32, kRun / 2>*>(rows.at(0) + column()));
    }

    float row_logarithms[kConfig.kWarpSamples], logarithms = 0, candidates = 0;
#pragma unroll
    for (int i = 0; i < kConfig.kWarpSamples; ++i) {
      float x[kRun], square = 0;
      read_floats<kConfig.dtype, kRun>(x, runs + i);
#pragma unroll
      for (const float value : x) square += value * value;
      square = warp_sum(square);
      // A row of zeros is padding. Neither NaN nor a sum that overflows may reach the other rows.
      const bool is_candidate = square > 0x1p-120f && square < 0x1p112f;
      row_logarithms[i] = is_candidate ? ptx::log2(square) : ptx::infinity();
      if (is_candidate) logarithms += row_logarithms[i], ++candidates;
    }
    Sums& sums = of_warps[warp];
    if (ptx::lane() == 0) sums.logarithms = logarithms, sums.candidates = candidates;
    ptx::sync_block();
    logarithms = candidates = 0;
#pragma unroll
    for (int other = 0; other < kSideWarps; ++other)
      logarithms += of_warps[other].logarithms, candidates += of_warps[other].candidates;
    const float most = logarithms / fmaxf(candidates, 1) + ptx::log2(kOutlier);

    float values[kRun] = {}, squares[kRun] = {}, count = 0;
#pragma unroll
    for (int i = 0; i < kConfig.kWarpSamples; ++i) {
      if (row_logarithms[i] > most) continue;
      float x[kRun];
      read_floats<kConfig.dtype, kRun>(x, runs + i);
      ++count;
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[j] += x[j], squares[j] += x[j] * x[j];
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
