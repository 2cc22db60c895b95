// Finds the batch and the KV split at an index of the grid; attention/params/split_kv.h gives the rule.
#pragma once

#include "attention/params/split_kv.h"
#include "tile/registers.h"

namespace fmha {

// A whole warp calls it. `blocks_of(batch)` counts a batch's blocks of keys.
template <class BlocksOf>
FMHA_DEVICE KvSplit find_split(const SplitKv& split, int grid_index, int batches, BlocksOf blocks_of) {
  int all = 0;
  for (int batch = ptx::lane(); batch < batches; batch += kWarpSize) all += blocks_of(batch);
  all = warp_sum(all);

  int splits_before = 0, slots_before = 0;
  for (int first = 0; first < batches; first += kWarpSize) {
    const int batch = first + ptx::lane(),
              splits = batch < batches ? split.splits_of(blocks_of(batch), all) : 0;
    const int splits_end = splits_before + warp_prefix_sum(splits),
              slots_end = slots_before + warp_prefix_sum(split.slots_of(splits));
    const int owner = ptx::uniform(warp_sum(int(splits_end <= grid_index)));
    if (owner < kWarpSize) {
      const int count = ptx::shuffle(splits, owner),
                first_slot = ptx::shuffle(slots_end, owner) - split.slots_of(count);
      return {first + owner,
              grid_index - ptx::shuffle(splits_end, owner) + count,
              {first_slot, first_slot + count}};
    }
    splits_before = ptx::shuffle(splits_end, kWarpSize - 1),
    slots_before = ptx::shuffle(slots_end, kWarpSize - 1);
  }
  return {};
}

}  // namespace fmha
