// The split-KV reduction (combine) kernel: merges the partial results in a fixed order, and stores O and LSE.
#pragma once

#include "attention/params/split_kv_reduce.h"
#include "attention/softmax/lse.h"

namespace fmha {

template <SplitKvReduceConfig kConfig>
class SplitKvReduce {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kRun = Partials::kRun, kDim = kConfig.value_dim, kRuns = ceil_div(kDim, kRun);
  static constexpr int kSplitsAtOnce = kConfig.splits_at_once;
  using Row = SoftmaxRow<kFeatures>;
  using Run = Vector<float, kRun>;

  struct Partial {
    RowTotals totals{Row::kLowestMax, 0, 0, Row::kLowestMax};
    Run output{};

    FMHA_DEVICE void add(const Partial& other) {
      const float row_max = fmaxf(totals.row_max, other.totals.row_max);
      const float ours = Row::weight(totals.row_max, row_max),
                  theirs = Row::weight(other.totals.row_max, row_max);
      const auto mixed = [&](float a, float b) { return fmaf(a, ours, b * theirs); };
      totals = {row_max, mixed(totals.sum, other.totals.sum),
                mixed(totals.rounded_sum, other.totals.rounded_sum),
                fmaxf(totals.max_score, other.totals.max_score)};
#pragma unroll
      for (int i = 0; i < kRun; ++i) output.x[i] = mixed(output.x[i], other.output.x[i]);
    }

    FMHA_DEVICE Partial shuffled(int lane_xor) const {
      const auto theirs = [&](float x) { return ptx::shuffle_xor(x, lane_xor); };
      Partial other{{theirs(totals.row_max), theirs(totals.sum), theirs(totals.rounded_sum),
                     kFeatures.max_score ? theirs(totals.max_score) : 0},
                    {}};
#pragma unroll
      for (int i = 0; i < kRun; ++i) other.output.x[i] = theirs(output.x[i]);
      return other;
    }
  };

 public:
  using Params = SplitKvReduceParams;

  static FMHA_DEVICE void run(const Params& params) {
    const Extras& extras = params.extras;
    const u32 row_warps = ceil_div(kRuns, params.column_lanes), query_warps = extras.heads * row_warps;
    u32 warp = ptx::block_index() * SplitKvReduceConfig::kWarps + ptx::warp_index();
    if constexpr (kFeatures.listed) {
      ptx::wait_for_previous_kernel();
      const int count = params.list.counts->split_queries;
#pragma unroll 1
      for (; warp / query_warps < params.most_queries;
           warp += ptx::block_count() * SplitKvReduceConfig::kWarps) {
        const SplitQuery own =
            params.list.split_queries[warp / query_warps];  // It does not wait for the count.
        if ((int(warp / query_warps) >= count) | (own.splits == 0)) return;
        reduce(params, own, warp / row_warps % extras.heads, warp % row_warps);
      }
    } else {
      const int head = warp / row_warps % extras.heads, query = warp / query_warps % extras.queries,
                batch = warp / query_warps / extras.queries;
      if (warp / query_warps >= params.most_queries) return;
      ptx::wait_for_previous_kernel();
      const Span used = params.partials_used[batch];
      if (used.size() == 1) return;
      reduce(params, {batch, query, used.begin * extras.queries + query, used.size(), extras.queries}, head,
             warp % row_warps);
    }
  }

 private:
  static FMHA_DEVICE void reduce(const Params& params, SplitQuery own, int head, int row_warp) {
    const Extras& extras = params.extras;
    const int length = kFeatures.bounds ? load_operand(extras.bounds + own.batch).queries : extras.queries;
    const u32 lanes = params.column_lanes;
    const int run = row_warp * lanes + ptx::lane() % lanes, first_split = ptx::lane() / lanes;
    const Run* outputs = reinterpret_cast<const Run*>(params.partials.outputs) + least(run, kRuns - 1);
    const int step = kWarpSize / lanes;
    Partial merged;
#pragma unroll 1
    for (int first = first_split; first < own.splits; first += kSplitsAtOnce * step) {
      Partial splits[kSplitsAtOnce];
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const i64 stored = extras.query_index(0, own.first_row + (first + i * step) * own.row_stride, head);
        if (first + i * step < own.splits)
          splits[i] = {params.partials.totals[stored], outputs[stored * kRuns]};
      }
#pragma unroll
      for (const Partial& split : splits) merged.add(split);
    }
    for (int bit = lanes; bit < kWarpSize; bit *= 2) merged.add(merged.shuffled(bit));
    if (first_split > 0) return;

    Row row{extras, own.batch, own.query, head, merged.totals};
    if (kFeatures.max_score && run == 0) row.store_max_score();
    const float normaliser = row.finalize(length);
    if (run == 0) row.store_lse(params.lse);
    const auto store_run = [&](void* array, float factor) {
      Element<kType>* output =
          static_cast<Element<kType>*>(array) +
          params.output_extents.index(extras.result_batch<kFeatures>(own.batch), own.query, head) * kDim +
          run * kRun;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (run * kRun + i < kDim) output[i] = rounded(merged.output.x[i] * factor);
      }
    };
    store_run(params.output, normaliser);
    if (kFeatures.dropout && params.unscaled_output)
      store_run(params.unscaled_output, Row::unscaled(normaliser, extras));
  }

  static FMHA_DEVICE Element<kType> rounded(float x) {
    if constexpr (kType == DType::kFloat32) {
      return x;
    } else {
      return u16(ptx::pack<kType>(x, 0));
    }
  }
};

}  // namespace fmha
