// Which part of which batch's keys a place in the grid has; attention/params/split_kv.h says how they are
// dealt out.
#pragma once

#include "attention/params/split_kv.h"
#include "tile/registers.h"

namespace fmha {

// A whole warp calls it. `blocks_of(batch)` counts a batch's blocks of keys.
template <class BlocksOf>
FMHA_DEVICE KvSplit find_split(const SplitKv& split, int place, int batches, BlocksOf blocks_of) {
  int all = 0;
  for (int batch = ptx::lane(); batch < batches; batch += kWarpSize) all += blocks_of(batch);
  all = warp_sum(all);

  int parts_before = 0, slots_before = 0;
  for (int first = 0; first < batches; first += kWarpSize) {
    const int batch = first + ptx::lane(),
              splits = batch < batches ? split.splits_of(blocks_of(batch), all) : 0;
    const int parts_end = parts_before + running_sum(splits),
              slots_end = slots_before + running_sum(split.slots_of(splits));
    const int owner = ptx::uniform(warp_sum(int(parts_end <= place)));
    if (owner < kWarpSize) {
      const int count = ptx::shuffle(splits, owner),
                first_slot = ptx::shuffle(slots_end, owner) - split.slots_of(count);
      return {
          first + owner, place - ptx::shuffle(parts_end, owner) + count, {first_slot, first_slot + count}};
    }
    parts_before = ptx::shuffle(parts_end, kWarpSize - 1),
    slots_before = ptx::shuffle(slots_end, kWarpSize - 1);
  }
  return {};
}

}  // namespace fmha
