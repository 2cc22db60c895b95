#include "attention/host/plan/forward/split_kv.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/fragment.h"

namespace fmha {
namespace {

// A thread may have 255 registers, which leaves a multiprocessor room for this many warps.
constexpr int kResidentWarps = 8;
constexpr int kMostWaves = 4, kLongSplitKeys = 512;

int tile_rows(const AttentionProblem& problem) { return problem.queries * problem.short_packed_gqa_heads(); }
i64 tiles_of_a_batch(const AttentionProblem& problem) {
  return problem.query_heads / problem.short_packed_gqa_heads();
}

// A split's float32 outputs should be small beside the keys and values that it reads.
int fewest_keys(const AttentionProblem& problem) { return greatest(64, 2 * tile_rows(problem)); }

i64 table_bytes(const AttentionProblem& problem) {
  return round_up(problem.batches * sizeof(Span), sizeof(RowTotals));
}

i64 partial_bytes(const AttentionProblem& problem) { return problem.queries * partial_row_bytes(problem); }

// How many partial results to make, on a GPU that runs this many tiles at once. Zero means no split.
//
// One wave of blocks has enough loads in flight, and more would only add results to reduce. But if the splits
// cannot nearly fill a wave, or the batches overflow it, a few tiles would run on alone. Several waves of
// shorter, but still long, splits shorten that tail.
int count_partials(const AttentionProblem& problem, i64 tiles_at_once, i64 bytes) {
  if (!problem.is_short() || problem.reproducible || problem.batches > SplitKv::kMostBatches) return 0;
  const int keys = problem.most_keys_seen();
  const bool countable = problem.batches * ceil_div(problem.keys, 16) <= std::numeric_limits<int>::max();
  if (keys < 2 * fewest_keys(problem) || !countable) return 0;
  const i64 wave = tiles_at_once / tiles_of_a_batch(problem);
  const bool fills_wave =
      problem.batches <= wave && (2 * problem.batches <= wave || 8 * problem.batches >= 7 * wave);
  const i64 most =
      std::max(kMostWaves * wave, problem.batches <= kMostWaves * wave ? 2 * problem.batches : 0);
  const i64 wanted = fills_wave ? wave : std::clamp(problem.batches * (keys / kLongSplitKeys), wave, most);
  const i64 partials =
      std::min({wanted, problem.batches * ceil_div(keys, fewest_keys(problem)),
                (std::min(bytes, kMostSplitBytes) - table_bytes(problem)) / partial_bytes(problem)});
  // Without bounds all batches are alike, and so all are split or none.
  return partials < (problem.features.bounds ? 2 : 2 * problem.batches) ? 0 : int(partials);
}

}  // namespace

i64 partial_row_bytes(const AttentionProblem& problem) {
  return problem.query_heads *
         (sizeof(RowTotals) + round_up(problem.value_dim, Partials::kRun) * sizeof(float));
}

int tiles_at_once(const TiledKernel& tiled, const Device& device, const Target& target) {
  if (!tiled.slices) return greatest(device.multiprocessors / tiled.scheduled_slices, 1);
  const int resident =
      least(target.resident_blocks(tiled.shared_bytes), kResidentWarps * kWarpSize / tiled.threads);
  return device.multiprocessors * resident / tiled.slices;
}

Partials ReducePlan::in(char* memory) const {
  return {reinterpret_cast<RowTotals*>(memory + totals_offset),
          reinterpret_cast<float*>(memory + outputs_offset)};
}

ReducePlan plan_reduce(const AttentionProblem& problem, Tiles tiles, i64 queries, int splits, i64 rows,
                       i64 offset, const Target& target) {
  Features features = problem.features;
  features.traced_window = features.segments = features.mask = features.mods.mask = features.key_scale =
      false;
  features.sharing = {}, features.listed = tiles == Tiles::kListed;
  // A lane has four splits or more to add, and adjacent lanes read at least 64 bytes.
  const int column_lanes = kWarpSize / std::bit_floor<u32>(clamp(splits / 4, 1, 8));
  const i64 warps =
      queries * problem.query_heads * ceil_div(problem.value_dim, column_lanes * Partials::kRun);
  constexpr int kWarps = SplitKvReduceConfig::kWarps;
  // A list may have no split at all, and the blocks that find nothing to do should be few.
  const i64 blocks = (warps + kWarps - 1) / kWarps, most_listed_blocks = 512;
  const SplitKvReduceConfig config{problem.dtype, int(problem.value_dim),
                                   features.listed && splits <= 4 ? 4 : 8, features};
  return {
      instantiate({"attention_split_kv_reduce", "attention/auxiliary/split_kv_reduce.h", "SplitKvReduce",
                   source_of(config)},
                  target, features.listed ? std::min(blocks, most_listed_blocks) : blocks, kWarps * kWarpSize,
                  0, {.resident = config.splits_at_once == 4 ? 4 : 1, .start = Start::kOverlapping}),
      int(queries), column_lanes, offset, offset + rows * problem.query_heads * i64(sizeof(RowTotals))};
}

Size split_kv_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  if (!lengths.are_known()) return !lengths.queries.is_known() || problem.is_short() ? kMostSplitBytes : 0;
  const int warps = ceil_div(tile_rows(problem), fragment::kWarpRows);
  const i64 most = kMostMultiprocessors * kResidentWarps / warps;
  // A smaller GPU can want more partials: the largest that takes several waves wants the most.
  const i64 crowded = std::min(most, 2 * problem.batches * tiles_of_a_batch(problem) - 1);
  const int partials = greatest(count_partials(problem, most, kMostSplitBytes),
                                count_partials(problem, crowded, kMostSplitBytes));
  return partials ? table_bytes(problem) + partials * partial_bytes(problem) : 0;
}

std::optional<SplitKvPlan> plan_split_kv(const AttentionProblem& problem, const TiledKernel& tiled, i64 bytes,
                                         const Device& device, const Target& target) {
  const int partials = count_partials(problem, tiles_at_once(tiled, device, target), bytes);
  if (partials == 0) return std::nullopt;
  return SplitKvPlan{
      partials, ceil_div(fewest_keys(problem), tiled.block_rows),
      plan_reduce(problem, Tiles::kSplitByBlocks, problem.batches * problem.queries,
                  partials / problem.batches, partials * problem.queries, table_bytes(problem), target)};
}

}  // namespace fmha
