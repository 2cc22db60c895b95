// Chooses the order of a persistent kernel's tiles.
#pragma once

#include "core/device.h"
#include "core/schedule.h"

namespace fmha {

struct TileGrid {
  int tiles, heads, batches;
  enum class Longest { kAllEqual, kFirst, kLast } longest;
  int sharing_heads;  // This many consecutive heads walk over the same data...
  i64 walked_bytes;   // ...which has this size.
};

struct SchedulePlan {
  Schedule schedule;
  int blocks;
  bool draws_tickets;  // Equal tiles are dealt out in rotation, which needs no counter.
};

SchedulePlan plan_schedule(const TileGrid& grid, const Device& device);

}  // namespace fmha
