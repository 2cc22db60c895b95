#include "attention/host/plan/schedule.h"

#include <algorithm>

namespace fmha {

TileGrid::Longest longest_tile(const AttentionProblem& problem, bool kv_stationary) {
  using Longest = TileGrid::Longest;
  // Most masks that users write are causal too, and the guess costs the others nothing.
  if (problem.causal || problem.features.mods.mask) return kv_stationary ? Longest::kFirst : Longest::kLast;
  return problem.windowed() || problem.features.bounds || problem.features.has_block_mask()
             ? Longest::kUnknown
             : Longest::kAllEqual;
}

std::vector<KernelPlan> ScheduledKernel::kernels() const {
  if (!block_mask) return {kernel};
  std::vector<KernelPlan> all;
  for (const auto& before : {block_mask->pack_mask, block_mask->kernel, block_mask->rank_tiles}) {
    if (before) all.push_back(*before);
  }
  all.push_back(kernel);
  return all;
}

ScheduledKernel schedule_kernel(const TiledKernel& tiled, const TileGrid& grid, const Device& device,
                                const Choice& choice) {
  const bool uneven = grid.longest != TileGrid::Longest::kAllEqual;
  Schedule schedule{grid.tiles, grid.heads, grid.batches, 1, 1, grid.longest == TileGrid::Longest::kLast};
  if (uneven) {
    // Data that every multiprocessor reads is cached in both halves of L2, and the other operands need room
    // too.
    const i64 fit =
        std::max<i64>(device.l2_bytes / 3 / grid.streamed_bytes, grid.fewest_in_section) * grid.sharing_heads;
    schedule.section = int(std::min<i64>(fit, grid.heads * grid.batches));
    // Tiles average half the longest, so two waves of them outlast it, and a third leaves short ones to fill
    // gaps. But overflowing L2 costs more than a ragged end, unless one wave overflows it anyway.
    // A ranked tile may be many times the average, and shares its data with few others, so it gets two.
    const int widest =
        std::max(2 * schedule.section, (grid.ranked ? 2 : 1) * device.multiprocessors / grid.tiles);
    schedule.closing_section =
        clamp(ceil_div(3 * device.multiprocessors, grid.tiles), schedule.section, widest);
  }
  // Equal tiles need no balancing, and a persistent block overlaps one tile's stores with the next's loads.
  const bool persists = !tiled.slices || (tiled.may_persist && !uneven);
  const i64 tiles = i64(schedule.size()) * std::max(tiled.slices, 1),
            blocks = persists ? std::min<i64>(tiles, device.multiprocessors) : tiles;
  return {instantiate(tiled.kernel, choice.target, blocks, tiled.threads, tiled.shared_bytes,
                      {.resident = tiled.resident, .start = family_of(choice).start}),
          tiled.stationary_rows, tiled.block_rows, schedule,
          grid.tiles_wait || (uneven && schedule.size() > blocks)};
}

}  // namespace fmha
