#include "attention/host/plan/block_mask.h"

#include <algorithm>

namespace fmha {
namespace {

constexpr int kFewestStationaryRows = 64;

i64 block_mask_batches(const AttentionProblem& problem) {
  const ExtraShapes& extras = problem.extras;
  const bool mod_varies =
      problem.features().mods.mask && (extras.mods.mask_reads_batch() || problem.batch_runs > 0);
  return extras.segments || extras.bounds || extras.mask.batches > 1 || mod_varies ? problem.batches : 1;
}

i64 block_mask_heads(const AttentionProblem& problem) {
  return problem.extras.mods.mask_reads_head() ? problem.query_heads : problem.extras.mask.heads;
}

MaskBits mask_bits(const PairShape& mask, bool kv_stationary) {
  return {nullptr, int(mask.batches * mask.heads), int(kv_stationary ? mask.keys : mask.queries),
          int(kv_stationary ? mask.queries : mask.keys)};
}

std::optional<KernelPlan> plan_pack_mask(const MaskBits& bits, bool kv_stationary, const Target& target) {
  if (bits.matrices == 0) return std::nullopt;
  constexpr int kThreads = PackMaskConfig::kWarps * kWarpSize;
  return instantiate({"attention_pack_mask", "attention/auxiliary/pack_mask.h", "PackMask"},
                     ConfigText("PackMaskConfig").set("kv_stationary", kv_stationary), target,
                     i64(bits.matrices) * bits.groups() * ceil_div(bits.rows, kThreads), kThreads, 0);
}

}  // namespace

i64 block_mask_bytes(const AttentionProblem& problem) {
  if (!problem.features().has_block_mask()) return 0;
  const auto bytes = [&](bool kv_stationary, int held, int walked) {
    // Room for each example's own lists, so that the memory for some examples adds up to enough for all.
    const i64 lists = problem.batches * block_mask_heads(problem) * ceil_div(held, kFewestStationaryRows);
    return mask_bits(problem.extras.mask, kv_stationary).bytes() +
           lists * round_up(block_list::words(walked) * sizeof(int), 16);  // What follows stays aligned.
  };
  return std::max(bytes(false, problem.queries, problem.keys), bytes(true, problem.keys, problem.queries));
}

std::optional<BlockMaskPlan> plan_block_mask(const AttentionProblem& problem, bool kv_stationary,
                                             int stationary_rows, int tile_heads, const Target& target) {
  const Features features = problem.features();
  if (!features.has_block_mask()) return std::nullopt;
  const int tiles = ceil_div(kv_stationary ? problem.keys : problem.queries, stationary_rows);
  if (stationary_rows < kFewestStationaryRows && tiles > 1)
    throw std::logic_error("the lists outgrow the scratch memory");
  const int words = block_list::words(kv_stationary ? problem.queries : problem.keys);
  const bool by_head = block_mask_heads(problem) > 1;
  const int members = by_head ? tile_heads : 1, heads = block_mask_heads(problem) / members;
  const i64 batches = block_mask_batches(problem), head_words = i64(tiles) * words;
  Features masks{};
  masks.bounds = features.bounds, masks.segments = features.segments, masks.mask = features.mask;
  masks.mods.mask = features.mods.mask;
  if (features.mask || features.mods.mask) masks.sharing.runs = features.sharing.runs;
  const ConfigText config =
      ConfigText("BlockMaskConfig").set("features", masks).set("kv_stationary", kv_stationary);
  const MaskBits bits = mask_bits(problem.extras.mask, kv_stationary);
  return BlockMaskPlan{
      plan_pack_mask(bits, kv_stationary, target),
      bits,
      instantiate({"attention_build_block_mask", "attention/auxiliary/build_block_mask.h", "BuildBlockMask",
                   problem.extras.mods.definitions(masks.mods)},
                  config, target, batches * heads * tiles, BlockMaskConfig::kWarps * kWarpSize,
                  BlockMaskConfig::kSharedBytes, {.cluster = 1, .resident = 2}),
      tiles,
      heads,
      members,
      {nullptr, batches > 1 ? heads * head_words : 0, by_head ? head_words : 0, words}};
}

}  // namespace fmha
