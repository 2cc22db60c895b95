// Builds the tile list: cuts each example into tiles and splits, and orders them.
#pragma once

#include "attention/params/tile_list.h"
#include "base/schedule.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

// Every thread block sums over all the examples, comes to the same splits, and lists its share of them.
template <TileListConfig kConfig>
class BuildTileList {
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kWarps = TileListConfig::kWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kTileQueries = kConfig.tile_queries, kBlockKeys = kConfig.block_keys;
  static constexpr bool kReproducible = kConfig.own_rows > 0;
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

    FMHA_DEVICE Span queries_of(int tile) const {
      const int first = queries.begin + tile * kTileQueries;
      return {first, least(first + kTileQueries, queries.end)};
    }
    FMHA_DEVICE Span blocks_of(Span some) const {
      return blocks_touching(band.seen_by_any(some), kBlockKeys);
    }
  };

  // A tile gets `blocks * per_block + rounding` splits, rounded down.
  struct SplitRule {
    float per_block, rounding;
  };

  // What the sums need of a piece.
  struct alignas(16) Size {
    int queries, tiles;
    int blocks;  // Of a tile of its last queries, which see the most.
    int most_splits;

    FMHA_DEVICE int splits(SplitRule rule) const {
      return kReproducible ? most_splits
                           : clamp(int(fmaf(blocks, rule.per_block, rule.rounding)), 1, most_splits);
    }
    FMHA_DEVICE float split_blocks(int splits) const { return blocks * ptx::reciprocal(splits); }
    FMHA_DEVICE bool is_memory_bound() const { return queries * kFeatures.packed_gqa_heads <= 32; }
  };

  struct Sums {
    int compute_bound, memory_bound;  // Tiles, for each head.
    int partial_rows, split_queries;

    FMHA_DEVICE void add(Size size, int splits) {
      const int tiles = size.tiles * splits, queries = splits > 1 ? size.queries : 0;
      memory_bound += size.is_memory_bound() ? tiles : 0, compute_bound += size.is_memory_bound() ? 0 : tiles;
      partial_rows += queries * splits, split_queries += queries;
    }
    FMHA_DEVICE Sums over_warp() const {
      return {warp_sum(compute_bound), warp_sum(memory_bound), warp_sum(partial_rows),
              warp_sum(split_queries)};
    }
    FMHA_DEVICE int tiles() const { return compute_bound + memory_bound; }
  };

  // The forward kernel waits for this one, whose time is that of its longest chain of instructions. So the
  // first pieces are measured only once, in parallel.
  struct Storage {
    Size sizes[kThreads];
    float times[kWarps];
  };
  static_assert(sizeof(Storage) == TileListConfig::kSharedBytes);

  FMHA_DEVICE explicit BuildTileList(const Params& params)
      : params_(params),
        limits_(params.limits),
        shared_(*reinterpret_cast<Storage*>(ptx::dynamic_shared())),
        pieces_(params.pieces) {}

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

  FMHA_DEVICE Size size_of(const Piece& piece) const {
    const int queries = piece.queries.size(), end = piece.band.rows;
    const int blocks =
        queries ? piece.blocks_of({greatest(end - kTileQueries, piece.queries.begin), end}).size() : 0;
    int most_splits = floor_div(blocks, kConfig.fewest_blocks);
    if constexpr (kReproducible)
      most_splits = least(most_splits, floor_div(kConfig.own_rows, greatest(queries, 1)));
    return {queries, ceil_div(queries, kTileQueries), blocks, greatest(most_splits, 1)};
  }

  // A warp calls `visit(index, size)` for each piece, in one of its lanes.
  template <class Visit>
  FMHA_DEVICE void for_each_piece(Visit visit) const {
#pragma unroll 1
    for (int index = ptx::lane(); index < least(pieces_, kThreads); index += kWarpSize)
      visit(index, shared_.sizes[index]);
#pragma unroll 1
    for (int index = kThreads + ptx::lane(); index < pieces_; index += kWarpSize)
      visit(index, size_of(piece_at(index)));
  }

  // No splits, or so many that the tiles fill from one to four waves, with each count rounded down or to the
  // nearest. The first kind cannot overflow a wave, and the second does not leave a tile twice as long.
  FMHA_DEVICE SplitRule candidate(int index, float all_blocks) const {
    const int waves = floor_div(index + 1, 2);
    return {waves * limits_.tiles_at_once * ptx::reciprocal(params_.heads * all_blocks),
            index % 2 ? 1e-3f : 0.5f};
  }

  // In blocks: whole waves of the longest tile or, if that is less, an even share and one more tile.
  FMHA_DEVICE float time_with(SplitRule rule, float all_blocks) const {
    Sums sums{};
    float longest = 0;
    for_each_piece([&](int, Size size) {
      const int splits = size.splits(rule);
      sums.add(size, splits), longest = fmaxf(longest, size.split_blocks(splits));
    });
    sums = sums.over_warp();
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) longest = fmaxf(longest, ptx::shuffle_xor(longest, bit));
    if (i64(sums.tiles()) * params_.heads > limits_.tiles || sums.partial_rows > limits_.partial_rows)
      return ptx::infinity();
    const float tile = longest + kOverheadBlocks,
                share = params_.heads * ptx::reciprocal(limits_.tiles_at_once);
    const float in_waves = ceilf(sums.tiles() * share - 1e-4f) * tile;
    const float all = all_blocks + kOverheadBlocks * sums.tiles();
    const float uneven = fmaxf(all * (share + ptx::reciprocal(greatest(sums.tiles(), 1))), tile);
    // To write and read a packed row's partial result takes about as long as two keys.
    const float reduction = sums.partial_rows * share * (2.f * kFeatures.packed_gqa_heads / kBlockKeys);
    return fminf(in_waves, uneven) + reduction + (sums.split_queries > 0) * kOverheadBlocks;
  }

  // Each warp tries one candidate.
  FMHA_DEVICE SplitRule fastest_rule() const {
    float all_blocks = 0;
    for_each_piece([&](int, Size size) { all_blocks += float(size.tiles) * size.blocks; });
    all_blocks = fmaxf(warp_sum(all_blocks), 1);
    const int warp = ptx::warp_index();
    const float time = time_with(candidate(warp, all_blocks), all_blocks);
    if (ptx::lane() == 0) shared_.times[warp] = time;
    ptx::sync_block();
    int best = 0;
    float shortest = shared_.times[0];
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      if (shared_.times[other] < shortest) best = other, shortest = shared_.times[other];
    }
    return candidate(best, all_blocks);
  }

  FMHA_DEVICE void build() const {
    const int first = ptx::block_index() * params_.block_pieces,
              end = least(first + params_.block_pieces, pieces_);
    Piece piece = piece_at(first);
    if (ptx::thread_index() < pieces_)
      shared_.sizes[ptx::thread_index()] = size_of(piece_at(ptx::thread_index()));
    ptx::sync_block();
    const SplitRule rule = kReproducible ? SplitRule{} : fastest_rule();

    // The pieces with the longest tiles go first. That takes a pass for each, so very many keep their order.
    const auto priority = [&](Size size) {
      return params_.block_pieces == 1 ? int(size.split_blocks(size.splits(rule))) : 0;
    };
    Size own = size_of(piece);
    const int own_priority = priority(own);
    Sums all{}, before{};
    for_each_piece([&](int index, Size size) {
      all.add(size, size.splits(rule));
      if (priority(size) + (index < first) > own_priority) before.add(size, size.splits(rule));
    });
    all = all.over_warp(), before = before.over_warp();
    if (first == 0 && ptx::thread_index() == 0)
      *params_.list.counts = {all.tiles() * params_.heads, all.split_queries}, *params_.tile_counter = 0;
#pragma unroll 1
    for (int next = first + 1;; ++next) {
      list(piece, own, own.splits(rule), before, all);
      if (next == end) return;
      before.add(own, own.splits(rule));
      piece = piece_at(next), own = size_of(piece);
    }
  }

  // The two kinds of tile are spread evenly among each other, so that some multiprocessors keep the memory
  // busy while the others keep their tensor cores busy. `index` counts those of its kind.
  FMHA_DEVICE int place_of(int index, bool is_memory_bound, const Sums& all) const {
    if (all.compute_bound == 0 || all.memory_bound == 0) return index;
    if (!is_memory_bound) return index + int(u64(index) * all.memory_bound / all.compute_bound);
    return index + int((u64(index + 1) * all.compute_bound + all.memory_bound - 1) / all.memory_bound);
  }

  FMHA_DEVICE void list(const Piece& piece, Size size, int splits, const Sums& before,
                        const Sums& all) const {
    const int heads = params_.heads, queries = size.queries;
    // With one tile, no keys are read again, and adjacent heads read adjacent memory.
    const int fit = size.tiles > 1 ? floor_div(limits_.l2_blocks, greatest(size.blocks, 1)) : heads;
    const int section = clamp(fit, 1, floor_div(heads, params_.group)) * params_.group;
    const Schedule schedule{size.tiles * splits, heads, 1, section, 2 * section, true};
    const int first = (size.is_memory_bound() ? before.memory_bound : before.compute_bound) * heads;
#pragma unroll 1
    for (int i = ptx::thread_index(); i < schedule.size(); i += kThreads) {
      const WorkTile work = schedule.at(i);
      const int tile = floor_div(work.tile, splits), split = work.tile - tile * splits;
      const Span rows = piece.queries_of(tile),
                 blocks = blocks_of_split(piece.blocks_of(rows), split, splits);
      params_.list.tiles[place_of(first + i, size.is_memory_bound(), all)] = {
          .batch = piece.batch,
          .head = work.head,
          .queries = rows,
          .blocks = blocks.empty() ? Span{0, 0} : blocks,
          .band = blocks.empty() ? Band{piece.band.rows, 0, 0, 0} : piece.band,
          .partial_row = splits > 1 ? before.partial_rows + split * queries + tile * kTileQueries : -1};
    }
#pragma unroll 1
    for (int i = ptx::thread_index(); splits > 1 && i < queries; i += kThreads) {
      params_.list.split_queries[before.split_queries + i] = {piece.batch, piece.queries.begin + i,
                                                              before.partial_rows + i, splits, queries};
    }
  }

  const Params& params_;
  const TileListLimits& limits_;
  Storage& shared_;
  int pieces_;
};

}  // namespace fmha
