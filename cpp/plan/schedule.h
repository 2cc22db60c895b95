// Chooses the order of a kernel's tiles.
#pragma once

#include "core/device.h"
#include "core/schedule.h"
#include "plan/kernel.h"

namespace fmha {

struct TileGrid {
  int tiles, heads, batches;
  enum class Longest { kAllEqual, kFirst, kLast } longest;
  int sharing_heads;  // This many consecutive heads walk over the same data...
  i64 walked_bytes;   // ...which has this size.
};

struct ScheduledKernel {
  KernelPlan kernel;
  int held_rows, block_rows;
  Schedule schedule;
  bool draws_tickets;  // Equal tiles are dealt out in rotation, which needs no counter.
};

ScheduledKernel schedule_kernel(const TiledKernel& tiled, const TileGrid& grid, const Device& device,
                                const Target& target);

}  // namespace fmha
