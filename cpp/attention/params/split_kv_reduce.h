// What the host and the kernel that reduces split-KV's partial results agree on.
#pragma once

#include "attention/params/tile_list.h"
#include "base/tensor.h"

namespace fmha {

// A warp takes some columns of one row.
struct SplitKvReduceConfig {
  static constexpr int kWarps = 8;

  DType dtype;
  int value_dim;
  int splits_at_once;  // Their loads are in flight together.
  Features features;
  FMHA_FIELDS(SplitKvReduceConfig, dtype, value_dim, splits_at_once, features);
};

struct SplitKvReduceParams {
  void* output;
  Extents output_extents;
  float* lse;
  Extras extras;
  Partials partials;
  const Span* partials_used;  // As in SplitKv.
  TileList list;              // Or its split queries.
  u32 most_queries;
  int column_lanes;       // A power of two. A warp's other lanes take other splits of the same columns.
  void* unscaled_output;  // The output before dropout's scale, or null.
};

}  // namespace fmha
