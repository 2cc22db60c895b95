// Split-KV (flash-decoding): each batch's keys are cut into splits, in proportion to its number of blocks.
#pragma once

#include "attention/params/extras.h"

namespace fmha {

// The state of a row's online softmax over some of the keys. Weights are exp(score - row_max).
struct alignas(16) RowTotals {
  float row_max;
  float sum, rounded_sum;  // Of the weights: exact, and as rounded for P @ V.
  float max_score;         // With that feature. `row_max` may be stale.
};

// Where splits leave their results. A partial row is one query's, in one split.
struct Partials {
  static constexpr int kRun = 4;  // Outputs are padded to, and reduced in, runs of this many.

  RowTotals* totals;  // [partial row, head]
  float* outputs;     // [partial row, head, column], not normalised.
};

// A query whose keys are split, and its partial rows.
struct SplitQuery {
  int batch, query;
  int first_row, splits, row_stride;
};

// One split's share of a tile's blocks. It is empty if there are fewer blocks than splits.
FMHA_CONSTEXPR Span blocks_of_split(Span all, int split, int splits) {
  const int each = floor_div(all.size(), splits), longer = all.size() - each * splits;
  const int begin = all.begin + split * each + least(split, longer);
  return {begin, begin + each + (split < longer)};
}

// For batches of one tile each, whose thread blocks find their own splits. That spares a short decoding step
// the kernel that builds a TileList.
//
// Each split writes a partial result, unless it is its batch's only one. Splits take the grid's indices in
// the order of their batches, so the idle blocks come last, and delay no other.
struct SplitKv {
  static constexpr int kMostBatches = 512;  // Every block of the grid reads the bounds of all.

  int partials;         // How many partial results the scratch memory holds.
  int fewest_blocks;    // In a split.
  Span* partials_used;  // [batch]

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
};

}  // namespace fmha
