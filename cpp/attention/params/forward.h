// The parameters of either family's forward kernel, besides the addresses of Q, K, V and O.
#pragma once

#include "attention/params/tile_list.h"
#include "base/pages.h"
#include "base/schedule.h"
#include "base/tensor.h"

namespace fmha {

// How the keys and values are stored.
struct KvFormat {
  DType key, value;  // The queries' type, or an 8-bit one.
  int page_size;     // Zero without paging.
  bool latent;       // The values are the keys' first columns.
  FMHA_FIELDS(KvFormat, key, value, page_size, latent);

  FMHA_CONSTEXPR bool is_8_bit() const { return bytes_of(key) == 1 || bytes_of(value) == 1; }
  // How many rows one of a warp's TMA copies takes from a page, or zero if TMA cannot load such blocks.
  FMHA_CONSTEXPR int page_box_rows(int block_keys) const {
    const int sizes = page_size | block_keys / kWarpgroupWarps, rows = sizes & -sizes;
    return page_size > 0 && rows >= 8 && !is_8_bit() ? rows : 0;
  }
};

struct KvArrays {
  const void *key, *value;
  PageTable pages;
};

// With a tile list, a WorkTile's `tile` is its index there.
struct ForwardJob {
  float* lse;
  Schedule schedule;
  u32* tile_counter;  // Starts at zero. If null, tiles are assigned round-robin.
  Band band;
  int group;  // The schedule's heads for each key head.
  float scale;
  Extras extras;
  BatchMap query_batches, key_batches, value_batches;
  Extents query_extents, key_extents, output_extents;  // The key's are also the value's, and may be a pool's.
  TileList list;
  Partials partials;

  FMHA_CONSTEXPR int key_head(WorkTile work) const { return floor_div(work.head, group); }

  template <Features kFeatures>
  FMHA_CONSTEXPR WorkTile tile_at(int index) const {
    if constexpr (!kFeatures.listed) return schedule.at(index);
    // Neither load waits for the other.
    const ListedTile& listed = list.tiles[least(index, list.capacity - 1)];
    return {index < list.counts->tiles ? index : WorkTile::none().tile, listed.head, listed.batch};
  }

  // A tile of the schedule may reach past the array's end.
  template <Features kFeatures>
  FMHA_CONSTEXPR Span queries_of(WorkTile work, int tile_queries) const {
    if constexpr (kFeatures.listed) return list.tiles[work.tile].queries;
    return {work.tile * tile_queries, (work.tile + 1) * tile_queries};
  }

  template <Features kFeatures>
  FMHA_CONSTEXPR float scale_of(WorkTile work) const {
    const float own = extras.scale_of<kFeatures>(work.batch, scale);
    if constexpr (!kFeatures.key_scale) return own;
    const i64 head = extras.head_index(work.batch, work.head * kFeatures.packed_gqa_heads);
    return own * load_operand(extras.key_scales + head);
  }

  template <Features kFeatures>
  FMHA_CONSTEXPR Band band_of(WorkTile work) const {
    if constexpr (kFeatures.listed) return list.tiles[work.tile].band;
    return extras.band_of<kFeatures, false>(band, work.batch);
  }

  // Never empty: a tile that sees no key visits one fully masked block, and so writes its zeros.
  template <Features kFeatures>
  FMHA_CONSTEXPR auto blocks_of(WorkTile work, int tile_queries, int block_keys) const {
    auto blocks = [&] {
      if constexpr (kFeatures.listed) {
        return TileBlocks<false>{list.tiles[work.tile].blocks, nullptr, kFeatures.has_block_mask()};
      } else {
        return extras.blocks_of<kFeatures>(band_of<kFeatures>(work), work.batch, work.head, work.tile,
                                           tile_queries, block_keys);
      }
    }();
    blocks.positions.end = greatest(blocks.positions.end, blocks.positions.begin + 1);
    return blocks;
  }
};

}  // namespace fmha
