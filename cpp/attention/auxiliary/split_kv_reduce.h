// The kernel that finishes the rows whose keys were split, adding the parts in a fixed order.
#pragma once

#include "attention/softmax/lse.h"

namespace fmha {

template <SplitKvReduceConfig kConfig>
class SplitKvReduce {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kRun = SplitKv::kRun, kDim = kConfig.value_dim, kRuns = ceil_div(kDim, kRun);
  static constexpr int kPartsAtOnce = 8;  // Their loads are under way together.
  using Row = RowSoftmax<kFeatures>;
  using Run = Vector<float, kRun>;

  struct Sums {
    RowTotals totals{Row::kLowestBase, 0, 0};
    Run output{};

    FMHA_DEVICE void add(const Sums& other) {
      const float base = fmaxf(totals.base, other.totals.base);
      const float ours = Row::weight(totals.base, base), theirs = Row::weight(other.totals.base, base);
      const auto mixed = [&](float a, float b) { return fmaf(a, ours, b * theirs); };
      totals = {base, mixed(totals.exact, other.totals.exact), mixed(totals.as_used, other.totals.as_used)};
#pragma unroll
      for (int i = 0; i < kRun; ++i) output.x[i] = mixed(output.x[i], other.output.x[i]);
    }

    FMHA_DEVICE Sums exchanged(int lane_xor) const {
      const auto theirs = [&](float x) { return ptx::shuffle_xor(x, lane_xor); };
      Sums other{{theirs(totals.base), theirs(totals.exact), theirs(totals.as_used)}, {}};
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
    const Span slots = params.split.slots_used[batch];
    if (slots.size() == 1) return;

    const int run = warp % row_warps * lanes + ptx::lane() % lanes, first_part = ptx::lane() / lanes;
    const Run* outputs = reinterpret_cast<const Run*>(params.split.outputs) + least(run, kRuns - 1);
    const int step = kWarpSize / lanes;
    Sums sums;
    for (int first = slots.begin + first_part; first < slots.end; first += kPartsAtOnce * step) {
      Sums splits[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const i64 stored = extras.query_index(first + i * step, query, head);
        if (first + i * step < slots.end) splits[i] = {params.split.totals[stored], outputs[stored * kRuns]};
      }
#pragma unroll
      for (const Sums& part : splits) sums.add(part);
    }
    for (int bit = lanes; bit < kWarpSize; bit *= 2) sums.add(sums.exchanged(bit));
    if (first_part > 0) return;

    Row row{extras, batch, query, head, sums.totals};
    const float normaliser = row.finish(length);
    if (run == 0) row.store(params.lse);
    const auto store_run = [&](void* array, float factor) {
      Element<kType>* output = static_cast<Element<kType>*>(array) + i64(index) * kDim + run * kRun;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (run * kRun + i < kDim) output[i] = rounded(sums.output.x[i] * factor);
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
