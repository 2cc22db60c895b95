// How a few queries' keys are split over the GPU: each batch gets parts in proportion to its blocks of keys.
#pragma once

#include "core/extras.h"

namespace fmha {

// What a row's softmax comes to, over some of the keys. Weights are exp(score - base).
struct alignas(16) RowTotals {
  float base;
  float exact, as_used;  // The sum of the weights, and of what the product with the values took for them.
};

// A batch's blocks, those of the batches before it, and those of all. Each batch has at least one.
struct BlockCounts {
  int own, before, all;
};

// A part leaves its results in a slot, unless it is its batch's only one. The grid has a place for each slot,
// and one more for each batch, so that none goes without. Some places stay idle.
struct KeySplit {
  static constexpr int kMostBatches = 512;  // Every block of the grid reads the bounds of all.
  static constexpr int kRun = 4;            // Outputs are padded to, and merged in, runs of this many.

  int slots;
  int fewest_blocks;  // In a part.
  Span* slots_used;   // [batch]
  RowTotals* totals;  // [slot, query, head]
  float* outputs;     // [slot, query, head, column], not normalised.

  FMHA_CONSTEXPR Span slots_of(BlockCounts blocks) const {
    const int first = int(i64(blocks.before) * slots / blocks.all);
    const int parts = least(int(i64(blocks.own) * slots / blocks.all), floor_div(blocks.own, fewest_blocks));
    return {first, first + greatest(parts, 1)};
  }

  // A batch's first place is its index plus its first slot. This says, without dividing, whether that is at
  // most `place`.
  FMHA_CONSTEXPR bool starts_by(int place, int batch, int blocks_before, int all_blocks) const {
    return i64(place - batch + 1) * all_blocks > i64(blocks_before) * slots;
  }
};

struct Part {
  int batch, index;
  Span slots;  // The batch's.

  FMHA_CONSTEXPR bool exists() const { return index < slots.size(); }
  FMHA_CONSTEXPR int slot() const { return slots.begin + index; }

  // Its share of a tile's blocks, which is empty if a survey has left fewer than there are parts.
  FMHA_CONSTEXPR Span share(Span all) const {
    const int each = floor_div(all.size(), slots.size()), longer = all.size() - each * slots.size();
    const int begin = all.begin + index * each + least(index, longer);
    return {begin, begin + each + (index < longer)};
  }
};

// The kernel that merges the parts. A warp takes some columns of one row.
struct MergeConfig {
  static constexpr int kWarps = 8;

  DType dtype;
  int value_dim;
  Features features;
};

struct MergeParams {
  void* output;
  float* residual;
  Extras extras;
  KeySplit split;
  int batches;
  int column_lanes;  // A power of two. A warp's other lanes take other parts of the same columns.
};

}  // namespace fmha
