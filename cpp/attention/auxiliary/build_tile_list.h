// Builds the tile list: cuts each example into tiles and splits, and orders them.
#pragma once

#include "attention/params/tile_list.h"
#include "base/schedule.h"
#include "ptx/memory.h"
#include "tile/registers.h"

namespace fmha {

// Every thread block sums over all the examples, comes to the same splits, and lists its share of them.
template <TileListConfig kConfig>
class BuildTileList {
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kWarps = TileListConfig::kWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kTileQueries = kConfig.tile_queries, kBlockKeys = kConfig.block_keys;
  // A tile's start and end take about as long as this many blocks, and so does the reduction.
  static constexpr float kOverheadBlocks = 2;

 public:
  using Params = TileListParams;

  static FMHA_DEVICE void run(const Params& params) { BuildTileList(params).build(); }

 private:
  // The rows of one example, or a flat batch's spare rows before its first example or after its last.
  struct Piece {
    int batch;
    Span queries;
    Band band;

    FMHA_DEVICE int tiles() const { return ceil_div(queries.size(), kTileQueries); }
    FMHA_DEVICE Span queries_of(int tile) const {
      const int first = queries.begin + tile * kTileQueries;
      return {first, least(first + kTileQueries, queries.end)};
    }
    FMHA_DEVICE Span blocks_of(Span some) const {
      return blocks_touching(band.seen_by_any(some), kBlockKeys);
    }
    // Of a tile of its last queries, which see the most.
    FMHA_DEVICE int blocks() const {
      if (queries.empty()) return 0;
      return blocks_of({greatest(band.rows - kTileQueries, queries.begin), band.rows}).size();
    }
    FMHA_DEVICE bool is_memory_bound() const { return queries.size() * kFeatures.packed_gqa_heads <= 32; }
  };

  // A tile gets `blocks * per_block + rounding` splits, rounded down.
  struct SplitRule {
    float per_block, rounding;
  };

  struct Sums {
    int compute_bound, memory_bound;  // Tiles, for each head.
    int partial_rows, split_queries;

    FMHA_DEVICE void add(const Piece& piece, int splits) {
      const int tiles = piece.tiles() * splits, queries = splits > 1 ? piece.queries.size() : 0;
      memory_bound += piece.is_memory_bound() ? tiles : 0,
          compute_bound += piece.is_memory_bound() ? 0 : tiles;
      partial_rows += queries * splits, split_queries += queries;
    }
    FMHA_DEVICE Sums over_warp() const {
      return {warp_sum(compute_bound), warp_sum(memory_bound), warp_sum(partial_rows),
              warp_sum(split_queries)};
    }
    FMHA_DEVICE int tiles() const { return compute_bound + memory_bound; }
  };

  FMHA_DEVICE explicit BuildTileList(const Params& params)
      : params_(params),
        limits_(params.limits),
        pieces_(params.batches + 2 * kFeatures.flat * params.extras.result_batch<kFeatures>(params.batches)) {
  }

  FMHA_DEVICE Piece piece_at(int index) const {
    const Extras& extras = params_.extras;
    if constexpr (!kFeatures.flat)
      return {index, {0, extras.queries}, extras.band_of<kFeatures, false>(params_.band, index)};
    const int examples = extras.flat_examples, outer = floor_div(index, examples + 2),
              example = index - outer * (examples + 2) - 1;
    const int batch = outer * examples + clamp(example, 0, examples - 1);
    const Band band = extras.band_of<kFeatures, false>(params_.band, batch);
    const int start = clamp(load_operand(params_.query_starts + batch), 0, band.rows);
    if (example < 0) return {batch, {0, start}, {}};
    if (example == examples) return {batch, {band.rows, extras.queries}, {}};
    return {batch, {start, band.rows}, band};
  }

  template <class Visit>
  FMHA_DEVICE void for_lanes_pieces(Visit visit) const {
    for (int index = ptx::lane(); index < pieces_; index += kWarpSize) visit(index, piece_at(index));
  }

  FMHA_DEVICE int splits_of(const Piece& piece, SplitRule rule) const {
    const int blocks = piece.blocks();
    const int wanted = kConfig.reproducible
                           ? floor_div(TileListConfig::kMostOwnRows, greatest(piece.queries.size(), 1))
                           : int(blocks * rule.per_block + rule.rounding);
    return greatest(least(wanted, floor_div(blocks, limits_.fewest_blocks)), 1);
  }

  // No splits, or so many that the tiles fill from one to four waves, with each count rounded down or to the
  // nearest. The first kind cannot overflow a wave, and the second does not leave a tile twice as long.
  FMHA_DEVICE SplitRule candidate(int index, float all_blocks) const {
    const int waves = (index + 1) / 2;
    return {waves * limits_.tiles_at_once / (params_.heads * all_blocks), index % 2 ? 1e-3f : 0.5f};
  }

  // An upper bound, in blocks: that of whole waves of the longest tile, or that of any greedy schedule.
  FMHA_DEVICE float time_with(SplitRule rule, float all_blocks) const {
    Sums sums{};
    int longest = 0;
    for_lanes_pieces([&](int, const Piece& piece) {
      const int splits = splits_of(piece, rule);
      sums.add(piece, splits), longest = greatest(longest, ceil_div(piece.blocks(), splits));
    });
    sums = sums.over_warp();
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) longest = greatest(longest, ptx::shuffle_xor(longest, bit));
    if (i64(sums.tiles()) * params_.heads > limits_.tiles || sums.partial_rows > limits_.partial_rows)
      return ptx::infinity();
    const float tile = longest + kOverheadBlocks;
    const float in_waves = ceil_div(sums.tiles() * params_.heads, limits_.tiles_at_once) * tile;
    const float mean = (all_blocks + kOverheadBlocks * sums.tiles()) * params_.heads / limits_.tiles_at_once;
    return (in_waves < mean + tile ? in_waves : mean + tile) + (sums.split_queries > 0) * kOverheadBlocks;
  }

  // Each warp tries one candidate.
  FMHA_DEVICE SplitRule fastest_rule() const {
    float all_blocks = 0;
    for_lanes_pieces([&](int, const Piece& piece) { all_blocks += float(piece.tiles()) * piece.blocks(); });
    all_blocks = fmaxf(warp_sum(all_blocks), 1);
    float* times = reinterpret_cast<float*>(ptx::dynamic_shared());
    const int warp = ptx::warp_index();
    const float time = time_with(candidate(warp, all_blocks), all_blocks);
    if (ptx::lane() == 0) times[warp] = time;
    ptx::sync_block();
    int best = 0;
#pragma unroll
    for (int other = 1; other < kWarps; ++other) best = times[other] < times[best] ? other : best;
    return candidate(best, all_blocks);
  }

  FMHA_DEVICE void build() const {
    const SplitRule rule = kConfig.reproducible ? SplitRule{} : fastest_rule();
    const Span own = blocks_of_split({0, pieces_}, ptx::block_index(), ptx::block_count());
    Sums all{}, before{};
    for_lanes_pieces([&](int index, const Piece& piece) {
      const int splits = splits_of(piece, rule);
      all.add(piece, splits);
      if (index < own.begin) before.add(piece, splits);
    });
    all = all.over_warp(), before = before.over_warp();
    if (ptx::block_index() == 0 && ptx::thread_index() == 0)
      *params_.list.counts = {all.tiles() * params_.heads, all.split_queries}, *params_.tile_counter = 0;
    for (int index = own.begin; index < own.end; ++index) {
      const Piece piece = piece_at(index);
      const int splits = splits_of(piece, rule);
      list(piece, splits, before, all);
      before.add(piece, splits);
    }
  }

  // The two kinds of tile are spread evenly among each other, so that some multiprocessors keep the memory
  // busy while the others keep their tensor cores busy. `index` counts those of its kind.
  FMHA_DEVICE int place_of(int index, bool is_memory_bound, const Sums& all) const {
    if (all.compute_bound == 0 || all.memory_bound == 0) return index;
    if (!is_memory_bound) return index + int(u64(index) * all.memory_bound / all.compute_bound);
    return index + int((u64(index + 1) * all.compute_bound + all.memory_bound - 1) / all.memory_bound);
  }

  FMHA_DEVICE void list(const Piece& piece, int splits, const Sums& before, const Sums& all) const {
    const int heads = params_.heads, queries = piece.queries.size();
    // With one tile, no keys are read again, and adjacent heads read adjacent memory.
    const int fit = piece.tiles() > 1 ? floor_div(limits_.l2_blocks, greatest(piece.blocks(), 1)) : heads;
    const int section = clamp(fit, 1, floor_div(heads, params_.group)) * params_.group;
    const Schedule schedule{piece.tiles() * splits, heads, 1, section, 2 * section, true};
    const int first = (piece.is_memory_bound() ? before.memory_bound : before.compute_bound) * heads;
    for (int i = ptx::thread_index(); i < schedule.size(); i += kThreads) {
      const WorkTile work = schedule.at(i);
      const int tile = floor_div(work.tile, splits), split = work.tile - tile * splits;
      const Span rows = piece.queries_of(tile),
                 blocks = blocks_of_split(piece.blocks_of(rows), split, splits);
      params_.list.tiles[place_of(first + i, piece.is_memory_bound(), all)] = {
          .batch = piece.batch,
          .head = work.head,
          .queries = rows,
          .blocks = blocks.empty() ? Span{0, 0} : blocks,
          .length = piece.band.rows,
          .partial_row = splits > 1 ? before.partial_rows + split * queries + tile * kTileQueries : -1};
    }
    for (int i = ptx::thread_index(); splits > 1 && i < queries; i += kThreads) {
      params_.list.split_queries[before.split_queries + i] = {piece.batch, piece.queries.begin + i,
                                                              before.partial_rows + i, splits, queries};
    }
  }

  const Params& params_;
  const TileListLimits& limits_;
  int pieces_;
};

}  // namespace fmha
