// Split-KV (flash-decoding): each batch's keys are cut into splits, in proportion to its number of blocks.
#pragma once

#include "attention/params/extras.h"
#include "base/tensor.h"

namespace fmha {

// The state of a row's online softmax over some of the keys. Weights are exp(score - row_max).
struct alignas(16) RowTotals {
  float row_max;
  float sum, rounded_sum;  // Of the weights: exact, and as rounded for P @ V.
  float max_score;         // With that feature. `row_max` may be stale.
};

// Each split writes a partial result, unless it is its batch's only one. Splits take the grid's indices in
// the order of their batches, so the idle blocks come last, and delay no other.
struct SplitKv {
  static constexpr int kMostBatches = 512;  // Every block of the grid reads the bounds of all.
  static constexpr int kRun = 4;  // Partial outputs are padded to, and reduced in, runs of this many.

  int partials;         // How many partial results the scratch memory holds.
  int fewest_blocks;    // In a split.
  Span* partials_used;  // [batch]
  RowTotals* totals;    // [partial, query, head]
  float* outputs;       // [partial, query, head, column], not normalised.

  // A batch's splits, from its number of blocks (at least one) and that of all batches.
  FMHA_CONSTEXPR int splits_of(int blocks, int all_blocks) const {
    return greatest(least(int(i64(blocks) * partials / all_blocks), floor_div(blocks, fewest_blocks)), 1);
  }
  FMHA_CONSTEXPR static int partials_of(int splits) { return splits > 1 ? splits : 0; }

  // Every batch gets a split, however few its blocks.
  FMHA_CONSTEXPR static int most_splits(int partials, int batches) { return partials + batches - 1; }
};

struct KvSplit {
  int batch, index;
  Span partials;  // The batch's.

  FMHA_CONSTEXPR bool exists() const { return index < partials.size(); }
  FMHA_CONSTEXPR int partial() const { return partials.begin + index; }

  // This split's share of a tile's blocks. It is empty if the block mask left fewer blocks than splits.
  FMHA_CONSTEXPR Span blocks_among(Span all) const {
    const int each = floor_div(all.size(), partials.size()), longer = all.size() - each * partials.size();
    const int begin = all.begin + index * each + least(index, longer);
    return {begin, begin + each + (index < longer)};
  }
};

// The kernel that reduces the partial results. A warp takes some columns of one row.
struct SplitKvReduceConfig {
  static constexpr int kWarps = 8;

  DType dtype;
  int value_dim;
  Features features;
  FMHA_FIELDS(SplitKvReduceConfig, dtype, value_dim, features);
};

struct SplitKvReduceParams {
  void* output;
  Extents output_extents;
  float* lse;
  Extras extras;
  SplitKv split_kv;
  int batches;
  int column_lanes;       // A power of two. A warp's other lanes take other splits of the same columns.
  void* unscaled_output;  // The output before dropout's scale, or null.
};

}  // namespace fmha
