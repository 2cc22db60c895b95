// How a few queries' keys are split over the GPU: each batch gets parts in proportion to its blocks of keys.
#pragma once

#include "attention/params/extras.h"

namespace fmha {

// What a row's softmax comes to, over some of the keys. Weights are exp(score - base).
struct alignas(16) RowTotals {
  float row_max;
  float sum, rounded_sum;  // The sum of the weights, and of what the product with the values took for them.
};

// A part leaves its results in a slot, unless it is its batch's only one. Parts take the grid's places in the
// order of their batches, so the places that stay idle come last, and delay no other.
struct SplitKv {
  static constexpr int kMostBatches = 512;  // Every block of the grid reads the bounds of all.
  static constexpr int kRun = 4;            // Outputs are padded to, and merged in, runs of this many.

  int slots;
  int fewest_blocks;  // In a part.
  Span* slots_used;   // [batch]
  RowTotals* totals;  // [slot, query, head]
  float* outputs;     // [slot, query, head, column], not normalised.

  // From a batch's blocks, of which it has at least one, and those of all.
  FMHA_CONSTEXPR int splits_of(int blocks, int all_blocks) const {
    return greatest(least(int(i64(blocks) * slots / all_blocks), floor_div(blocks, fewest_blocks)), 1);
  }
  FMHA_CONSTEXPR static int slots_of(int splits) { return splits > 1 ? splits : 0; }

  // No batch goes without a part, however small its share.
  FMHA_CONSTEXPR static int most_splits(int slots, int batches) { return slots + batches - 1; }
};

struct KvSplit {
  int batch, index;
  Span slots;  // The batch's.

  FMHA_CONSTEXPR bool exists() const { return index < slots.size(); }
  FMHA_CONSTEXPR int slot() const { return slots.begin + index; }

  // Its share of a tile's blocks, which is empty if a survey has left fewer than there are parts.
  FMHA_CONSTEXPR Span blocks_among(Span all) const {
    const int each = floor_div(all.size(), slots.size()), longer = all.size() - each * slots.size();
    const int begin = all.begin + index * each + least(index, longer);
    return {begin, begin + each + (index < longer)};
  }
};

// The kernel that merges the parts. A warp takes some columns of one row.
struct SplitKvReduceConfig {
  static constexpr int kWarps = 8;

  DType dtype;
  int value_dim;
  Features features;
  FMHA_FIELDS(SplitKvReduceConfig, dtype, value_dim, features);
};

struct SplitKvReduceParams {
  void* output;
  float* lse;
  Extras extras;
  SplitKv split;
  int batches;
  int column_lanes;       // A power of two. A warp's other lanes take other parts of the same columns.
  void* unscaled_output;  // The output before dropout's scale, or null.
};

}  // namespace fmha
