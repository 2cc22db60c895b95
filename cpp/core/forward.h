// What the host and the forward kernel agree on.
#pragma once

#include "core/band.h"
#include "core/fragment.h"
#include "core/schedule.h"
#include "core/sm90_block.h"
#include "core/swizzle.h"
#include "core/tensor.h"

namespace fmha {

// Fixed when the kernel is compiled.
struct ForwardConfig {
  DType dtype;
  int head_dim, value_dim;
  int consumers;  // Each takes 64 of the tile's queries.
  int block_keys;
  int query_stages, key_stages, value_stages;
  bool queries_in_registers;
  int outbox_columns;  // How much of its output a warp can send at once.

  FMHA_CONSTEXPR int tile_queries() const { return consumers * fragment::kWarpgroupRows; }

  FMHA_CONSTEXPR int shared_bytes() const {
    return round_up(query_stages * swizzle::tile_bytes(tile_queries(), head_dim) +
                        key_stages * swizzle::tile_bytes(block_keys, head_dim) +
                        value_stages * swizzle::tile_bytes(block_keys, value_dim) +
                        swizzle::tile_bytes(tile_queries(), outbox_columns) + sm90::kControlBytes,
                    swizzle::kPeriodBytes);
  }
};

struct ForwardParams {
  TensorMap query, key, value, output;
  float* residual;
  u32* tickets;  // A counter that starts at zero, or null to deal the tiles out in rotation.
  Schedule schedule;
  Band band;
  int group;  // Query heads for each key head.
  float scale;
};

}  // namespace fmha
