// Finds the batch and the KV split at an index of the grid; attention/params/split_kv.h gives the rule.
#pragma once

#include "attention/params/split_kv.h"
#include "tile/registers.h"

namespace fmha {

// A whole warp calls it. `blocks_of(batch)` counts a batch's blocks of keys.
template <class BlocksOf>
FMHA_DEVICE KvSplit find_split(const SplitKv& split_kv, int grid_index, int batches, BlocksOf blocks_of) {
  int all = 0;
  for (int batch = ptx::lane(); batch < batches; batch += kWarpSize) all += blocks_of(batch);
  all = warp_sum(all);

  int splits_before = 0, partials_before = 0;
  for (int first = 0; first < batches; first += kWarpSize) {
    const int batch = first + ptx::lane(),
              splits = batch < batches ? split_kv.splits_of(blocks_of(batch), all) : 0;
    const int splits_end = splits_before + warp_prefix_sum(splits),
              partials_end = partials_before + warp_prefix_sum(split_kv.partials_of(splits));
    const int owner = ptx::uniform(warp_sum(int(splits_end <= grid_index)));
    if (owner < kWarpSize) {
      const int count = ptx::shuffle(splits, owner),
                first_partial = ptx::shuffle(partials_end, owner) - split_kv.partials_of(count);
      return {first + owner,
              grid_index - ptx::shuffle(splits_end, owner) + count,
              {first_partial, first_partial + count}};
    }
    splits_before = ptx::shuffle(splits_end, kWarpSize - 1),
    partials_before = ptx::shuffle(partials_end, kWarpSize - 1);
  }
  return {};
}

}  // namespace fmha
