// Chooses the order of a kernel's tiles.
#pragma once

#include "attention/host/plan/block_mask.h"
#include "base/device.h"
#include "base/schedule.h"

namespace fmha {

struct TileGrid {
  int tiles, heads, batches;
  enum class Longest { kAllEqual, kUnknown, kFirst, kLast } longest;
  int sharing_heads;          // This many consecutive heads walk over the same data...
  i64 streamed_bytes;         // ...which has this size.
  int fewest_in_section = 1;  // Of those groups of heads, even if they overflow L2.
  bool tiles_wait = false;    // For earlier ones, as in TileScheduler.
};

// Among the tiles of queries, or of keys.
TileGrid::Longest longest_tile(const AttentionProblem& problem, bool kv_stationary);

struct ScheduledKernel {
  KernelPlan kernel;
  int stationary_rows, block_rows;
  Schedule schedule;
  bool uses_tile_counter;  // Equal tiles are dealt out in rotation, which needs no counter.
  std::optional<BlockMaskPlan> survey;

  std::vector<KernelPlan> kernels() const;
};

ScheduledKernel schedule_kernel(const TiledKernel& tiled, const TileGrid& grid, const Device& device,
                                const Target& target);

}  // namespace fmha
