// Builds the block mask: for each tile, the blocks that segment ids, the dense mask and `mask_mod` leave
// visible, each marked as full or partial.
#pragma once

#include "attention/params/build_block_mask.h"
#include "attention/softmax/mask.h"
#include "tile/global.h"

namespace fmha {

// A thread block takes one tile, and each of its warps classifies one of the tile's blocks at a time.
template <BlockMaskConfig kConfig>
class BuildBlockMask {
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kWarps = BlockMaskConfig::kWarps, kAtOnce = BlockMaskConfig::kBlocksAtOnce;
  enum Finding { kSomeVisible = 1, kSomeMasked = 2 };
  using Frag = ScoreFragment<kFeatures, MaskBits::kGroupColumns, kConfig.kv_stationary>;

 public:
  using Params = BlockMaskParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (params.needed && !*params.needed) return;
    const u32 index = ptx::block_index();
    if (params.tile_counter && index == 0 && ptx::thread_index() == 0) *params.tile_counter = 0;
    const int tile = index % params.tiles, head = index / params.tiles % params.heads,
              batch = index / params.tiles / params.heads;
    const Band band = params.extras.band_of<kFeatures, kConfig.kv_stationary>(params.band, batch);
    const Span blocks = band.blocks_seen_by(tile, params.stationary_rows, params.block_rows);
    const Span rows{tile * params.stationary_rows, least((tile + 1) * params.stationary_rows, band.rows)};
    const Span heads{head * params.gqa_heads, (head + 1) * params.gqa_heads};
    int* findings = reinterpret_cast<int*>(ptx::dynamic_shared());
    block_list::Writer writer{params.extras.block_mask.of(batch, head, tile)};
    const int warp = ptx::warp_index();
    const Frag frag{params.extras, batch};
    Ids row_ids{};
    for (int first = blocks.begin; first < blocks.end; first += kAtOnce) {
      const int count = least(blocks.end - first, kAtOnce);
      if constexpr (kFeatures.segments) {
        // All at once, so that no block's loads wait for L2.
        const int end = least((first + count) * params.block_rows, frag.columns());
        for (int column = first * params.block_rows + ptx::thread_index() * 8; column < end;
             column += kWarps * kWarpSize * 8)
          ptx::prefetch(frag.column_segments() + column);
        row_ids = ids_of(frag.row_segments(), rows);
      }
      for (int i = warp; i < count; i += kWarps) {
        const int found =
            classify_block(params.extras, batch, heads, rows, row_ids, first + i, params.block_rows);
        if (ptx::lane() == 0) findings[i] = found;
      }
      ptx::sync_block();
      for (int i = 0; i < count && warp == 0; i += kWarpSize) {
        const int found = i + ptx::lane() < count ? findings[i + ptx::lane()] : 0;
        const u32 visible = ptx::ballot(found & kSomeVisible), masked = ptx::ballot(found & kSomeMasked);
        for (int j = 0; j < kWarpSize && visible >> j && ptx::lane() == 0; ++j) {
          if (visible >> j & 1) writer.add({first + i + j, bool(masked >> j & 1)});
        }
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
    const int first = load_operand(segments + rows.begin);
    Ids ids{first, first};
#pragma unroll 4
    for (int row = rows.begin + ptx::lane(); row < rows.end; row += kWarpSize) {
      const int id = load_operand(segments + row);
      ids = {least(ids.least, id), greatest(ids.greatest, id)};
    }
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      ids = {least(ids.least, ptx::shuffle_xor(ids.least, bit)),
             greatest(ids.greatest, ptx::shuffle_xor(ids.greatest, bit))};
    }
    return ids;
  }

  static FMHA_DEVICE int classify_block(const Extras& extras, int batch, Span heads, Span rows, Ids ours,
                                        int block, int width) {
    const Frag first{extras, batch, heads.begin, rows.begin};
    const Span columns{block * width, least((block + 1) * width, first.columns())};
    bool is_full = !kFeatures.mask;
    if constexpr (kFeatures.segments) {
      const Ids theirs = ids_of(first.column_segments(), columns);
      if (greatest(greatest(ours.least, theirs.least), 0) > least(ours.greatest, theirs.greatest))
        return kSomeMasked;
      is_full &= ours.least == ours.greatest && theirs.least == theirs.greatest;
      // Where ids are sorted, ranges that overlap share an end.
      const auto is_end = [&](int id) { return id >= 0 && (id == ours.least || id == ours.greatest); };
      if (!kFeatures.mask && !kFeatures.mods.mask && !is_full &&
          (is_end(theirs.least) || is_end(theirs.greatest)))
        return kSomeVisible | kSomeMasked;
    }
    if constexpr (kFeatures.mods.mask) {
      bool may_be_visible = false;
      for (int head = heads.begin; head < heads.end; ++head) {
        const op::Range<bool> kept = mask_mod_range(Frag{extras, batch, head, 0}, rows, columns);
        is_full &= kept.low, may_be_visible |= kept.high;
      }
      if (!may_be_visible) return kSomeMasked;
    }
    if (is_full) return kSomeVisible;

    const u32 slots = ~0u >> (kWarpSize - width / MaskBits::kLanes);
    u32 any = 0, all = slots;
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll(kFeatures.mods.mask ? 1 : 4)
      for (int row = rows.begin; row < rows.end; row += fragment::kWarpRows) {
        u32 visible[] = {slots, slots};
        apply_element_masks(visible, Frag{extras, batch, head, row}, columns.begin, width);
        any |= visible[0] | visible[1], all &= visible[0] & visible[1];
        // Only `mask_mod` exits early: the other masks' loads gain more from overlapping.
        if (kFeatures.mods.mask && ptx::any_lane(any != 0) && ptx::any_lane(all != slots))
          return kSomeVisible | kSomeMasked;
      }
    }
    const int seen = ptx::any_lane(any != 0) * kSomeVisible;
    return seen | ptx::any_lane(all != slots) * kSomeMasked;
  }
};

}  // namespace fmha
