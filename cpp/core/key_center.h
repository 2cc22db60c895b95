// The kernel that estimates the part which each head's keys have in common, from a sample of them.
#pragma once

#include "core/tensor.h"

namespace fmha {

// A block takes one head, or a chunk of a wide one, which then counts as a head of its own.
struct KeyCenterConfig {
  static constexpr int kLaneColumns = 8, kLaneFloats = kLaneColumns + 3, kRowsInFlight = 4;

  DType dtype;
  int head_dim;
  int row_lanes;  // A power of two.
  int warps;

  FMHA_CONSTEXPR int chunks() const { return ceil_div(head_dim, row_lanes * kLaneColumns); }
  FMHA_CONSTEXPR int shared_bytes() const { return warps * row_lanes * kLaneFloats * 4; }
};

struct KeyCenterParams {
  const void* key;
  void* centers;       // [batch, head, dim]
  const int* samples;  // [batch, head, sample]: a key, or -1 for none. Null for every `step`th and `last`.
  Extents extents;
  int sample_count, step, last;
};

}  // namespace fmha
