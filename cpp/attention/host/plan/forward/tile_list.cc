#include "attention/host/plan/forward/tile_list.h"

#include <algorithm>

namespace fmha {
namespace {

constexpr int kCountsBytes = 16, kFewestSplitKeys = 128, kMostSplitTiles = 4096, kMostListingBlocks = 264;
// No listed tile has fewer packed rows, unless it has all of an example's queries or the batch only decodes.
constexpr int kFewestTileRows = 32;

// Such splits are made however full the GPU is, so their partial results must be small beside their keys.
int reproducible_split_keys(const AttentionProblem& problem) { return 16 * clamp(problem.group(), 32, 128); }

// As in TileListConfig. An example's take about 2 MiB at most.
constexpr int kMostOwnRows = 32;
int own_rows(const AttentionProblem& problem) {
  return problem.reproducible ? std::clamp<i64>((2 << 20) / partial_row_bytes(problem), 8, kMostOwnRows) : 0;
}

// The examples, and a flat batch's two runs of spare rows.
Size pieces_of(const AttentionProblem& problem, const Lengths& lengths) {
  return problem.features.flat ? lengths.batches * (lengths.flat_examples + 2) : lengths.batches;
}

// A block that the keys only reach into counts too.
Size most_partial_rows(const AttentionProblem& problem, const Lengths& lengths, int sharers = 1) {
  const Size rows = lengths.batches * lengths.queries;
  const Size keys = lengths.are_known() ? Size(problem.most_keys_seen()) : lengths.keys;
  if (!problem.reproducible) {
    const Size fit = kMostSplitBytes / sharers / partial_row_bytes(problem);
    return lengths.are_known() ? least(rows * (keys / kFewestSplitKeys), fit) : fit;
  }
  const Size splits = (keys + 2 * kMostShortRows) / reproducible_split_keys(problem);
  if (!splits.may_exceed(1)) return 0;
  return least(rows * splits, pieces_of(problem, lengths) * own_rows(problem));
}

// The tiles that splits may add.
Size most_split_tiles(const AttentionProblem& problem, Size partial_rows, i64 heads) {
  return problem.reproducible ? partial_rows * heads : least(partial_rows * heads, kMostSplitTiles);
}

// Each split query has two partial rows or more, and so its record takes at most this much of each.
constexpr int kSplitQueryBytes = 16;
static_assert(sizeof(SplitQuery) <= 2 * kSplitQueryBytes);

}  // namespace

TileList TileListPlan::in(char* memory) const {
  return {reinterpret_cast<TileList::Counts*>(memory), reinterpret_cast<ListedTile*>(memory + kCountsBytes),
          reinterpret_cast<SplitQuery*>(memory + split_queries_offset), limits.tiles};
}

bool needs_tile_list(const AttentionProblem& problem, const AttentionFamily& family) {
  return problem.features.flat || (problem.kv.latent && family.lists_latent_tiles);
}

bool gains_by_tile_list(const AttentionProblem& problem, const AttentionFamily& family, int multiprocessors) {
  if (problem.features.dropout || problem.batches * problem.query_heads >= 1 << 25) return false;
  if (problem.reproducible) {
    return 2 * problem.queries <= kMostOwnRows &&
           (problem.ignores_capacity() || most_partial_rows(problem, problem.lengths()).value > 0);
  }
  const int keys = problem.most_keys_seen();
  if (problem.is_short()) return !family.decodes && keys >= kLongContext;
  // A chunk of a long context, whose tiles are too few for the GPU. With lengths, even two waves may be
  // uneven.
  const i64 tiles = problem.batches * problem.query_heads * ceil_div(problem.queries, kMostShortRows);
  return !problem.features.has_block_mask() && !problem.is_wide() &&
         keys >= std::max<i64>(2 * kLongContext, 4 * problem.queries) &&
         4 * tiles <= (problem.features.bounds ? 8 : 3) * multiprocessors;
}

Size tile_list_bytes(const AttentionProblem& problem, const Lengths& lengths, int sharers) {
  const auto lists = [&](const AttentionFamily* family) {
    if (needs_tile_list(problem, *family)) return true;
    if (!lengths.are_known()) return problem.reproducible && problem.is_short() && !problem.features.dropout;
    return family->may_take(problem) &&
           gains_by_tile_list(problem, *family, ceil_div(kMostMultiprocessors, sharers));
  };
  if (std::ranges::none_of(kAttentionFamilies, lists)) return 0;
  const Size partial_rows = most_partial_rows(problem, lengths, sharers);
  const Size tiles =
      (ceil_div(lengths.batches * lengths.queries, kFewestTileRows) + pieces_of(problem, lengths)) *
          problem.query_heads +
      most_split_tiles(problem, partial_rows, problem.query_heads);
  return kCountsBytes + tiles * sizeof(ListedTile) +
         partial_rows * (kSplitQueryBytes + partial_row_bytes(problem));
}

std::optional<TileListPlan> plan_tile_list(const AttentionProblem& problem, const TiledKernel& tiled,
                                           i64 bytes, const Device& device, const Target& target) {
  const Lengths lengths = problem.lengths();
  const i64 heads = problem.query_heads / tiled.packed_gqa_heads, pieces = pieces_of(problem, lengths).value;
  const i64 rows = problem.result_batches() * problem.queries;
  const int at_once = greatest(tiles_at_once(tiled, device, target), 1);
  i64 partial_rows = most_partial_rows(problem, lengths).value;
  i64 tiles = heads * (problem.features.flat ? std::min(rows / tiled.stationary_rows + pieces, rows)
                                             : pieces * ceil_div(problem.queries, tiled.stationary_rows));
  const i64 split_tiles = most_split_tiles(problem, partial_rows, heads).value;
  tiles += problem.reproducible ? split_tiles : std::min<i64>(split_tiles, 4 * at_once);
  const i64 split_queries_offset = kCountsBytes + tiles * sizeof(ListedTile);
  const i64 fit = (bytes - split_queries_offset) / (kSplitQueryBytes + partial_row_bytes(problem));
  if (bytes < split_queries_offset || (problem.reproducible && fit < partial_rows)) return std::nullopt;
  partial_rows = std::min(partial_rows, fit);

  const int split_keys = problem.reproducible
                             ? reproducible_split_keys(problem)
                             : greatest(kFewestSplitKeys, 2 * tiled.stationary_rows * tiled.packed_gqa_heads);
  const TileListLimits limits{
      .tiles = int(tiles),
      .partial_rows = int(partial_rows),
      .tiles_at_once = at_once,
      .l2_blocks = int(device.l2_bytes / 3 / (tiled.block_rows * problem.key_and_value_bytes()))};
  const Features features{.bounds = problem.features.bounds,
                          .traced_window = problem.features.traced_window,
                          .flat = problem.features.flat,
                          .packed_gqa_heads = tiled.packed_gqa_heads};
  const TileListConfig config{features, tiled.stationary_rows, tiled.block_rows,
                              ceil_div(split_keys, tiled.block_rows), own_rows(problem)};
  const int block_pieces = ceil_div(pieces, kMostListingBlocks);
  TileListPlan plan{instantiate({"attention_build_tile_list", "attention/auxiliary/build_tile_list.h",
                                 "BuildTileList", source_of(config)},
                                target, ceil_div(pieces, block_pieces), config.kWarps * kWarpSize,
                                config.kSharedBytes, {.start = Start::kEarly}),
                    int(pieces), block_pieces, limits, split_queries_offset};
  if (partial_rows > 1) {
    // The order of the reduction's sum follows from this guess, so with `reproducible` it is fixed.
    const i64 fewest_tiles = heads * std::max(problem.batches, rows / tiled.stationary_rows);
    const int splits =
        problem.reproducible ? 1 : least(at_once / fewest_tiles, problem.most_keys_seen() / split_keys);
    plan.reduce = plan_reduce(problem, Tiles::kListed, std::min(rows, partial_rows / 2), splits, partial_rows,
                              split_queries_offset + partial_rows * kSplitQueryBytes, target);
  }
  return plan;
}

}  // namespace fmha
