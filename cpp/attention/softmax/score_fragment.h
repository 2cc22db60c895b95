// Where a warp's 16 rows of scores lie in the problem. Each option's code takes one, and a block of columns.
#pragma once

#include "attention/params/extras.h"
#include "attention/softmax/pack_gqa.h"
#include "tile/registers.h"

namespace fmha {

// The rows are queries or, if it is transposed, keys. With packed GQA, `first_row` is a packed row, and `row`
// and `head` give a row's query and head.
template <Features kScoreFeatures, int kBlockColumns, bool kIsTransposed = false>
struct ScoreFragment {
  static constexpr Features kFeatures = kScoreFeatures;
  static constexpr int kColumns = kBlockColumns, kHeads = kFeatures.packed_gqa_heads;
  static constexpr bool kTransposed = kIsTransposed;
  using Scores = Accumulator<kColumns>;
  using StagedBias = FragmentA<kFeatures.bias.staged_dtype(), kColumns>;

  const Extras& extras;
  int batch, first_head, first_row;  // The head is the query's.
  int listed_end = 0;

  // The arrays' sizes, whatever the batch's lengths. For a listed tile, the rows end with its own.
  FMHA_DEVICE int rows() const { return kFeatures.listed ? listed_end : array_rows(); }
  FMHA_DEVICE int array_rows() const { return kTransposed ? extras.keys : extras.queries; }
  FMHA_DEVICE int columns() const { return kTransposed ? extras.queries : extras.keys; }

  // The warp's rows, up to the array's end.
  FMHA_DEVICE Span own_rows() const {
    return {floor_div(first_row, kHeads), least(ceil_div(first_row + fragment::kWarpRows, kHeads), rows())};
  }

  FMHA_DEVICE int packed_row(int half) const { return first_row + fragment::row(ptx::lane(), half); }
  FMHA_DEVICE int row(int half) const { return PackGqa<kHeads>::query(packed_row(half)); }
  FMHA_DEVICE int head(int half) const { return first_head + PackGqa<kHeads>::head(packed_row(half)); }
  static FMHA_DEVICE int column(Block block, int slot) {
    return block.index * kColumns + fragment::column(ptx::lane(), slot);
  }

  // For loads: a row past the end is masked, so any other will do in its place.
  FMHA_DEVICE int clamped_row(int half) const { return least(row(half), rows() - 1); }

  FMHA_DEVICE const int* row_segments() const {
    return (kTransposed ? extras.key_segments : extras.query_segments) + i64(batch) * array_rows();
  }
  FMHA_DEVICE const int* column_segments() const {
    return (kTransposed ? extras.query_segments : extras.key_segments) + i64(batch) * columns();
  }

  FMHA_DEVICE int matrix_in(const PairLayout& layout, int half) const {
    return layout.matrix<kFeatures>(batch, head(half));
  }
  FMHA_DEVICE i64 head_index(int half) const { return extras.head_index(batch, head(half)); }
};

}  // namespace fmha
