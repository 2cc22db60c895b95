#include "attention/host/plan/block_mask.h"

namespace fmha {
namespace {

constexpr int kFewestStationaryRows = 64;

i64 block_mask_batches(const AttentionProblem& problem) {
  const Features& features = problem.features;
  const bool mod_varies =
      features.mods.mask && (problem.mods.mask_reads_batch() || features.sharing.runs > 0);
  return features.segments || features.bounds || features.traced_window || problem.mask.batches > 1 ||
                 mod_varies
             ? problem.batches
             : 1;
}

i64 block_mask_heads(const AttentionProblem& problem) {
  return problem.mods.mask_reads_head() ? problem.query_heads : problem.mask.heads;
}

Size mask_bits_bytes(const PairShape& mask, const Lengths& lengths, bool kv_stationary) {
  if (mask.batches == 0) return 0;
  Size rows = mask.queries > 1 ? lengths.queries : 1, columns = mask.keys > 1 ? lengths.keys : 1;
  if (kv_stationary) std::swap(rows, columns);
  return lengths.mask_batches * mask.heads * rows * ceil_div(columns, MaskBits::kGroupColumns) *
         (MaskBits::kGroupColumns / 8);
}

MaskBits bits_of(const PairShape& mask, bool kv_stationary) {
  return {nullptr, int(mask.batches * mask.heads), int(kv_stationary ? mask.keys : mask.queries),
          int(kv_stationary ? mask.queries : mask.keys)};
}

std::optional<KernelPlan> plan_pack_mask(const MaskBits& bits, bool kv_stationary, const Target& target) {
  if (bits.matrices == 0) return std::nullopt;
  constexpr int kThreads = PackMaskConfig::kWarps * kWarpSize;
  return instantiate({"attention_pack_mask", "attention/auxiliary/pack_mask.h", "PackMask",
                      source_of(PackMaskConfig{kv_stationary})},
                     target, i64(bits.matrices) * bits.groups() * ceil_div(bits.rows, kThreads), kThreads, 0,
                     {.start = Start::kEarly});
}

}  // namespace

Size block_mask_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  if (!problem.features.has_block_mask()) return 0;
  if (problem.features.flat) return mask_bits_bytes(problem.mask, lengths, false);
  const auto bytes = [&](bool kv_stationary, Size stationary, Size streamed) {
    // Room for each example's own lists, so that the memory for some examples adds up to enough for all.
    const Size lists =
        lengths.batches * block_mask_heads(problem) * ceil_div(stationary, kFewestStationaryRows);
    return mask_bits_bytes(problem.mask, lengths, kv_stationary) +
           lists * round_up(block_list::words(streamed) * sizeof(int), 16);  // What follows stays aligned.
  };
  return greatest(bytes(false, lengths.queries, lengths.keys), bytes(true, lengths.keys, lengths.queries));
}

std::optional<BlockMaskPlan> plan_block_mask(const AttentionProblem& problem, bool kv_stationary,
                                             int stationary_rows, int tile_heads, bool ranks,
                                             const Target& target) {
  const Features& features = problem.features;
  if (!features.has_block_mask()) return std::nullopt;
  const int tiles = ceil_div(kv_stationary ? problem.keys : problem.queries, stationary_rows);
  if (stationary_rows < kFewestStationaryRows && tiles > 1)
    throw std::logic_error("the block mask outgrows the scratch memory");
  // Tiles of twice the fewest rows leave room for the ranks.
  const RankTilesConfig ranking;
  ranks &= stationary_rows >= 2 * kFewestStationaryRows && tiles > 2 && tiles <= ranking.most_tiles;
  const int words = block_list::words(int(kv_stationary ? problem.queries : problem.keys)) + ranks;
  const bool by_head = block_mask_heads(problem) > 1;
  const int heads_per_list = by_head ? tile_heads : 1, heads = block_mask_heads(problem) / heads_per_list;
  const i64 batches = block_mask_batches(problem), head_words = i64(tiles) * words;
  Features masks{.bounds = features.bounds,
                 .traced_window = features.traced_window,
                 .segments = features.segments,
                 .mask = features.mask};
  masks.mods.mask = features.mods.mask;
  if (features.mask || features.mods.mask) masks.sharing.runs = features.sharing.runs;
  const KernelClass kernel{"attention_build_block_mask", "attention/auxiliary/build_block_mask.h",
                           "BuildBlockMask", source_of(BlockMaskConfig{masks, kv_stationary}),
                           problem.mods.definitions(masks.mods)};
  const MaskBits bits = bits_of(problem.mask, kv_stationary);
  std::optional<KernelPlan> rank_tiles;
  if (ranks) {
    rank_tiles = instantiate(
        {"attention_rank_tiles", "attention/auxiliary/rank_tiles.h", "RankTiles", source_of(ranking)}, target,
        batches * heads, ranking.kThreads, ranking.most_tiles * sizeof(int), {.start = Start::kEarly});
  }
  return BlockMaskPlan{
      plan_pack_mask(bits, kv_stationary, target),
      bits,
      instantiate(kernel, target, batches * heads * tiles, BlockMaskConfig::kWarps * kWarpSize,
                  BlockMaskConfig::kSharedBytes, {.resident = 2, .start = Start::kEarly}),
      tiles,
      heads,
      heads_per_list,
      {nullptr, batches > 1 ? heads * head_words : 0, by_head ? head_words : 0, words, ranks},
      mask_bits_bytes(problem.mask, problem.lengths(), kv_stationary).value,
      rank_tiles};
}

std::optional<BlockMaskPlan> plan_mask_bits(const AttentionProblem& problem, const Target& target) {
  if (!problem.features.mask) return std::nullopt;
  const MaskBits bits = bits_of(problem.mask, false);
  return BlockMaskPlan{plan_pack_mask(bits, false, target), bits};
}

}  // namespace fmha
