// The kernel that lists, for each tile, the blocks in which segments and the dense mask leave something
// visible.
#pragma once

#include "core/extras.h"
#include "tile/global.h"

namespace fmha {

// A block takes one tile, and each of its warps one of the tile's blocks at a time.
template <SurveyConfig kConfig>
class Survey {
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kWarps = SurveyConfig::kWarps;
  enum Finding { kSomeSeen = 1, kSomeHidden = 2 };

 public:
  using Params = SurveyParams;

  static FMHA_DEVICE void run(const Params& params) {
    const u32 index = ptx::block_index();
    const int tile = index % params.tiles, head = index / params.tiles % params.heads,
              batch = index / params.tiles / params.heads;
    const Band band = params.extras.band_of<kFeatures, kConfig.holds_keys>(params.band, batch);
    const Span blocks = band.blocks_seen_by(tile, params.held_rows, params.block_rows);
    const Span rows{tile * params.held_rows, least((tile + 1) * params.held_rows, band.rows)};
    const Span heads{head * params.members, (head + 1) * params.members};
    int* findings = reinterpret_cast<int*>(ptx::dynamic_shared());
    block_list::Writer writer{params.extras.lists.of(batch, head, tile)};
    const int warp = ptx::warp_index();
    for (int first = blocks.begin; first < blocks.end; first += kWarps) {
      const int own = first + warp;
      const Span columns{own * params.block_rows, least((own + 1) * params.block_rows, band.columns)};
      const Span queries = kConfig.holds_keys ? columns : rows, keys = kConfig.holds_keys ? rows : columns;
      const int found = own < blocks.end ? inspect(params.extras, batch, heads, queries, keys) : 0;
      if (ptx::lane() == 0) findings[warp] = found;
      ptx::sync_block();
      for (int i = 0; i < kWarps && ptx::thread_index() == 0; ++i) {
        if (findings[i] & kSomeSeen) writer.add({first + i, bool(findings[i] & kSomeHidden)});
      }
      ptx::sync_block();
    }
    if (ptx::thread_index() == 0) writer.finish();
  }

 private:
  struct Ids {
    int least, greatest;
  };

  static FMHA_DEVICE Ids ids_of(const int* segments, Span rows) {
    Ids ids{segments[rows.begin], segments[rows.begin]};
#pragma unroll 4
    for (int row = rows.begin + ptx::lane(); row < rows.end; row += kWarpSize) {
      ids = {least(ids.least, segments[row]), greatest(ids.greatest, segments[row])};
    }
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      ids = {least(ids.least, ptx::exchange(ids.least, bit)),
             greatest(ids.greatest, ptx::exchange(ids.greatest, bit))};
    }
    return ids;
  }

  static FMHA_DEVICE int inspect(const Extras& extras, int batch, Span heads, Span queries, Span keys) {
    bool rows_differ = kFeatures.mask && extras.mask_layout.query_stride != 0;
    if constexpr (kFeatures.segments) {
      const Ids ours = ids_of(extras.query_segments + i64(batch) * extras.queries, queries);
      const Ids theirs = ids_of(extras.key_segments + i64(batch) * extras.keys, keys);
      if (greatest(greatest(ours.least, theirs.least), 0) > least(ours.greatest, theirs.greatest))
        return kSomeHidden;
      rows_differ |= ours.least != ours.greatest;
    }
    return rows_differ ? inspect_cells<16>(extras, batch, heads, queries, keys)
                       : inspect_cells<1>(extras, batch, heads, {queries.begin, queries.begin + 1}, keys);
  }

  template <int kRowsAtOnce>
  static FMHA_DEVICE int inspect_cells(const Extras& extras, int batch, Span heads, Span queries, Span keys) {
    int found = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int first = queries.begin; first < queries.end && found != (kSomeSeen | kSomeHidden);
           first += kRowsAtOnce) {
        bool any = false, all = true;
#pragma unroll 4
        for (int key = keys.begin + ptx::lane(); key < keys.end; key += kWarpSize) {
#pragma unroll
          for (int i = 0; i < kRowsAtOnce; ++i) {
            const bool seen = extras.admits<kFeatures>(batch, head, least(first + i, queries.end - 1), key);
            any |= seen, all &= seen;
          }
        }
        found |= ptx::any_lane(any) * kSomeSeen;
        found |= ptx::any_lane(!all) * kSomeHidden;
      }
    }
    return found;
  }
};

}  // namespace fmha
