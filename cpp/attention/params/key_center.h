// The config and parameters of FindKeyCenter, which looks for a component common to all of a head's keys.
#pragma once

#include "base/tensor.h"

namespace fmha {

// A block takes one head. Each chunk of a wide one's columns has a center of its own.
struct KeyCenterConfig {
  static constexpr int kLaneColumns = 8, kLaneFloats = kLaneColumns + 4, kGroupsInFlight = 4;

  DType dtype;
  int head_dim;
  int row_lanes;  // A power of two.
  int warps;
  FMHA_FIELDS(KeyCenterConfig, dtype, head_dim, row_lanes, warps);

  FMHA_CONSTEXPR int shared_bytes() const { return warps * row_lanes * kLaneFloats * 4; }
};

struct KeyCenterParams {
  const void* key;
  const bool* seen;  // [batch, head, key], or null for all of the first `reach`.
  void* centers;     // [batch, head, dim]
  bool* flags;       // [batch, head]: whether the component is large enough to need the shift pass.
  Extents extents;
  int heads;
  int reach, groups, group_size;  // The first and the last seen key of each group are sampled.
};

}  // namespace fmha
