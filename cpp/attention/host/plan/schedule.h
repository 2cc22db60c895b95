// Chooses the order of a kernel's tiles.
#pragma once

#include "attention/host/plan/block_mask.h"
#include "attention/host/plan/family.h"
#include "base/schedule.h"

namespace fmha {

struct TileGrid {
  int tiles, heads, batches;
  enum class Longest { kAllEqual, kUnknown, kFirst, kLast } longest;
  int sharing_heads;          // This many consecutive heads stream the same data...
  i64 streamed_bytes;         // ...which has this size.
  int fewest_in_section = 1;  // Such groups of heads in a section, even if they overflow L2.
  bool tiles_wait = false;    // For earlier ones, as in TileScheduler.
  bool ranked = false;        // As in BlockMask.
};

TileGrid::Longest longest_tile(const AttentionProblem& problem, bool kv_stationary);

struct ScheduledKernel {
  KernelPlan kernel;
  int stationary_rows, block_rows;
  Schedule schedule;
  bool uses_tile_counter;  // Dynamic scheduling. Equal tiles are assigned round-robin instead.
  std::optional<BlockMaskPlan> block_mask = {};

  std::vector<KernelPlan> kernels() const;
};

ScheduledKernel schedule_kernel(const TiledKernel& tiled, const TileGrid& grid, const Device& device,
                                const Choice& choice);

}  // namespace fmha
