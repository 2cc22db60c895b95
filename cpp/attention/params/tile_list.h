// A list of the forward kernel's tiles, which a kernel builds from the examples' lengths. It serves flat
// batches, and splits the keys of examples that have any number of tiles.
#pragma once

#include "attention/params/split_kv.h"

namespace fmha {

struct alignas(16) ListedTile {
  int batch, head;  // The head counts groups of packed GQA heads.
  Span queries;     // The rows that it stores.
  Span blocks;
  Band band;        // With no columns if it has no blocks, and no rows if its rows are spare.
  int partial_row;  // Of its first query, or -1 if its keys are not split.

  FMHA_CONSTEXPR bool is_split() const { return partial_row >= 0; }
  FMHA_CONSTEXPR int partial_row_of_query_0() const { return partial_row - queries.begin; }
};

struct TileList {
  struct Counts {
    int tiles, split_queries;
  };

  Counts* counts;
  ListedTile* tiles;
  SplitQuery* split_queries;
  int capacity;  // Of `tiles`.
};

struct TileListConfig {
  static constexpr int kWarps = 8, kSharedBytes = kWarps * (kWarpSize * 16 + sizeof(float));

  Features features;
  int tile_queries, block_keys;
  int fewest_blocks;  // In a split.
  // With `reproducible`, an example's splits depend on it alone, and have at most so many partial rows.
  // Otherwise it is zero.
  int own_rows;
  FMHA_FIELDS(TileListConfig, features, tile_queries, block_keys, fewest_blocks, own_rows);
};

// What a list has room for, and the GPU that it is balanced for.
struct TileListLimits {
  int tiles, partial_rows;
  int tiles_at_once;
  int l2_blocks;  // How many blocks of keys and values a section of the schedule may stream.
};

struct TileListParams {
  Extras extras;
  Band band;
  const int* query_starts;  // [batch], of a flat batch.
  int pieces,
      block_pieces;  // The examples and a flat batch's runs of spare rows: all, and for each thread block.
  int heads, group;  // As in ForwardJob.
  TileListLimits limits;
  TileList list;
  u32* tile_counter;  // It is zeroed.
};

}  // namespace fmha
