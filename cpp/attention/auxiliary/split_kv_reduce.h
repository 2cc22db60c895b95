// The split-KV reduction (combine) kernel: merges the partial results in a fixed order, and stores O and LSE.
#pragma once

#include "attention/softmax/lse.h"

namespace fmha {

template <SplitKvReduceConfig kConfig>
class SplitKvReduce {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kRun = SplitKv::kRun, kDim = kConfig.value_dim, kRuns = ceil_div(kDim, kRun);
  static constexpr int kSplitsAtOnce = 8;  // Their loads are in flight together.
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
    const u32 lanes = params.column_lanes, row_warps = ceil_div(kRuns, lanes);
    const u32 warp = ptx::block_index() * SplitKvReduceConfig::kWarps + ptx::warp_index(),
              index = warp / row_warps;
    const int head = index % extras.heads, query = index / extras.heads % extras.queries,
              batch = index / extras.heads / extras.queries;
    if (batch >= params.batches) return;
    const int length = kFeatures.bounds ? load_operand(extras.bounds + batch).queries : extras.queries;
    ptx::wait_for_previous_kernel();
    const Span partials = params.split_kv.partials_used[batch];
    if (partials.size() == 1) return;

    const int run = warp % row_warps * lanes + ptx::lane() % lanes, first_split = ptx::lane() / lanes;
    const Run* outputs = reinterpret_cast<const Run*>(params.split_kv.outputs) + least(run, kRuns - 1);
    const int step = kWarpSize / lanes;
    Partial merged;
    for (int first = partials.begin + first_split; first < partials.end; first += kSplitsAtOnce * step) {
      Partial splits[kSplitsAtOnce];
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const i64 stored = extras.query_index(first + i * step, query, head);
        if (first + i * step < partials.end)
          splits[i] = {params.split_kv.totals[stored], outputs[stored * kRuns]};
      }
#pragma unroll
      for (const Partial& split : splits) merged.add(split);
    }
    for (int bit = lanes; bit < kWarpSize; bit *= 2) merged.add(merged.shuffled(bit));
    if (first_split > 0) return;

    Row row{extras, batch, query, head, merged.totals};
    if (kFeatures.max_score && run == 0) row.store_max_score();
    const float normaliser = row.finalize(length);
    if (run == 0) row.store_lse(params.lse);
    const auto store_run = [&](void* array, float factor) {
      Element<kType>* output = static_cast<Element<kType>*>(array) +
                               params.output_extents.index(batch, query, head) * kDim + run * kRun;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (run * kRun + i < kDim) output[i] = rounded(merged.output.x[i] * factor);
      }
    };
    store_run(params.output, normaliser);
    if (kFeatures.dropout && params.unscaled_output)
      store_run(params.unscaled_output, Row::unscaled(normaliser, extras));
  }

 private:
  static FMHA_DEVICE Element<kType> rounded(float x) {
    if constexpr (kType == DType::kFloat32) {
      return x;
    } else {
      return u16(ptx::pack<kType>(x, 0));
    }
  }
};

}  // namespace fmha
