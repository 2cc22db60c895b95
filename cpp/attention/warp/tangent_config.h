// What the host and the warp family's tangent kernel agree on.
#pragma once

#include "attention/params/tangent.h"
#include "base/warp_tiling.h"

namespace fmha {

// Shared memory holds the resident Q, the resident dQ, then the stages.
struct WarpTangentConfig {
  WarpTiling tiling;
  Chunking qk;
  int value_dim;
  int slice;  // As in the forward kernel.
  Features features;
  Tangents tangents;
  FMHA_FIELDS(WarpTangentConfig, tiling, qk, value_dim, slice, features, tangents);

  FMHA_CONSTEXPR int slices() const { return ceil_div(value_dim, slice); }
  FMHA_CONSTEXPR int stages_offset() const { return (1 + tangents.query) * qk.resident_bytes(tiling); }
  FMHA_CONSTEXPR int stage_bytes() const {
    return greatest(qk.stage_bytes(tiling), tiling.block_bytes(slice));
  }
  FMHA_CONSTEXPR int shared_bytes() const { return stages_offset() + kWarpStages * stage_bytes(); }
};

struct WarpTangentParams {
  const void *query, *key, *value, *d_query, *d_key, *d_value;
  void* d_output;
  TangentJob job;
};
static_assert(sizeof(WarpTangentParams) <= 4096, "a kernel's parameters must fit on any GPU");

}  // namespace fmha
