// Where a warp's 16 rows of scores lie. Every link of the score and mask chain takes one, and a block of
// columns.
#pragma once

#include "core/extras.h"
#include "tile/registers.h"

namespace fmha {

// The rows are queries or, if it is transposed, keys.
template <Features kStripFeatures, int kBlockColumns, bool kIsTransposed = false>
struct Strip {
  static constexpr Features kFeatures = kStripFeatures;
  static constexpr int kColumns = kBlockColumns;
  static constexpr bool kTransposed = kIsTransposed;
  using Scores = Accumulator<kColumns>;
  using StagedBias = Packed<kFeatures.bias.stages ? kFeatures.bias.dtype : DType::kFloat16, kColumns>;

  const Extras& extras;
  int batch, head, first_row;  // The head is the query's.

  // Of the arrays, whatever the batch's lengths.
  FMHA_DEVICE int rows() const { return kTransposed ? extras.keys : extras.queries; }
  FMHA_DEVICE int columns() const { return kTransposed ? extras.queries : extras.keys; }

  FMHA_DEVICE int row(int half) const { return first_row + fragment::row(ptx::lane(), half); }
  static FMHA_DEVICE int column(Block block, int slot) {
    return block.index * kColumns + fragment::column(ptx::lane(), slot);
  }

  // For reading: a cell past the end is hidden, so any other will do in its place.
  FMHA_DEVICE int real_row(int half) const { return least(row(half), rows() - 1); }
  FMHA_DEVICE int real_column(Block block, int slot) const {
    return least(column(block, slot), columns() - 1);
  }
  FMHA_DEVICE int query(Block block, int half, int slot) const {
    return kTransposed ? real_column(block, slot) : real_row(half);
  }

  FMHA_DEVICE const int* row_segments() const {
    return (kTransposed ? extras.key_segments : extras.query_segments) + i64(batch) * rows();
  }
  FMHA_DEVICE const int* column_segments() const {
    return (kTransposed ? extras.query_segments : extras.key_segments) + i64(batch) * columns();
  }

  FMHA_DEVICE int matrix_in(const PairLayout& layout) const { return layout.matrix<kFeatures>(batch, head); }
  FMHA_DEVICE i64 head_index() const { return extras.head_index(batch, head); }
  FMHA_DEVICE i64 query_index(int query) const {
    return (i64(batch) * extras.queries + query) * extras.heads + head;
  }
};

}  // namespace fmha
