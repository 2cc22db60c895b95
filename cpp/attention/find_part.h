// Which part of which batch's keys a place in the grid has; core/key_split.h says how they are dealt out.
#pragma once

#include "core/key_split.h"
#include "tile/registers.h"

namespace fmha {

// A whole warp calls it. `blocks_of(batch)` counts a batch's blocks of keys.
template <class BlocksOf>
FMHA_DEVICE Part find_part(const KeySplit& split, int place, int batches, BlocksOf blocks_of) {
  int all = 0;
  for (int batch = ptx::lane(); batch < batches; batch += kWarpSize) all += blocks_of(batch);
  all = warp_sum(all);

  int passed = 0, passed_blocks = 0, so_far = 0;  // A batch is passed if the next starts by this place.
  for (int first = 0; first < batches; first += kWarpSize) {
    const int batch = first + ptx::lane(), own = batch < batches ? blocks_of(batch) : 0;
    const int through = so_far + running_sum(own);
    if (split.starts_by(place, batch + 1, through, all)) ++passed, passed_blocks += own;
    so_far = ptx::from_lane(through, kWarpSize - 1);
  }
  const int batch = ptx::uniform(warp_sum(passed)), before = ptx::uniform(warp_sum(passed_blocks));
  const Span slots = split.slots_of({blocks_of(batch), before, ptx::uniform(all)});
  return {batch, place - batch - slots.begin, slots};
}

}  // namespace fmha
