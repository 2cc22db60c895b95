#include "attention/host/block_mask.h"

#include <algorithm>

namespace fmha {
namespace {

constexpr int kFewestHeldRows = 64;

i64 surveyed_batches(const AttentionProblem& problem) {
  const ExtraShapes& extras = problem.extras;
  const bool mod_varies =
      problem.features().mods.mask && (extras.mods.mask_reads_batch() || problem.batch_runs > 0);
  return extras.segments || extras.bounds || extras.mask.batches > 1 || mod_varies ? problem.batches : 1;
}

i64 surveyed_heads(const AttentionProblem& problem) {
  return problem.extras.mods.mask_reads_head() ? problem.query_heads : problem.extras.mask.heads;
}

MaskBits mask_bits(const PairShape& mask, bool holds_keys) {
  return {nullptr, int(mask.batches * mask.heads), int(holds_keys ? mask.keys : mask.queries),
          int(holds_keys ? mask.queries : mask.keys)};
}

std::optional<KernelPlan> plan_pack_mask(const MaskBits& bits, bool holds_keys, const Target& target) {
  if (bits.matrices == 0) return std::nullopt;
  constexpr int kThreads = PackMaskConfig::kWarps * kWarpSize;
  return instantiate({"attention_pack_mask", "attention/auxiliary/pack_mask.h", "PackMask"},
                     ConfigText("PackMaskConfig").set("holds_keys", holds_keys), target,
                     i64(bits.matrices) * bits.groups() * ceil_div(bits.rows, kThreads), kThreads, 0);
}

}  // namespace

i64 survey_bytes(const AttentionProblem& problem) {
  if (!problem.features().surveyed()) return 0;
  const auto bytes = [&](bool holds_keys, int held, int walked) {
    // Room for each example's own lists, so that the memory for some examples adds up to enough for all.
    const i64 lists = problem.batches * surveyed_heads(problem) * ceil_div(held, kFewestHeldRows);
    return mask_bits(problem.extras.mask, holds_keys).bytes() +
           lists * round_up(block_list::words(walked) * sizeof(int), 16);  // What follows stays aligned.
  };
  return std::max(bytes(false, problem.queries, problem.keys), bytes(true, problem.keys, problem.queries));
}

std::optional<SurveyPlan> plan_survey(const AttentionProblem& problem, bool holds_keys, int held_rows,
                                      int tile_heads, const Target& target) {
  const Features features = problem.features();
  if (!features.surveyed()) return std::nullopt;
  const int tiles = ceil_div(holds_keys ? problem.keys : problem.queries, held_rows);
  if (held_rows < kFewestHeldRows && tiles > 1)
    throw std::logic_error("the lists outgrow the scratch memory");
  const int words = block_list::words(holds_keys ? problem.queries : problem.keys);
  const bool by_head = surveyed_heads(problem) > 1;
  const int members = by_head ? tile_heads : 1, heads = surveyed_heads(problem) / members;
  const i64 batches = surveyed_batches(problem), head_words = i64(tiles) * words;
  Features masks{};
  masks.bounds = features.bounds, masks.segments = features.segments, masks.mask = features.mask;
  masks.mods.mask = features.mods.mask;
  if (features.mask || features.mods.mask) masks.sharing.runs = features.sharing.runs;
  const ConfigText config = ConfigText("SurveyConfig").set("features", masks).set("holds_keys", holds_keys);
  const MaskBits bits = mask_bits(problem.extras.mask, holds_keys);
  return SurveyPlan{plan_pack_mask(bits, holds_keys, target),
                    bits,
                    instantiate({"attention_survey", "attention/auxiliary/build_block_mask.h", "Survey",
                                 problem.extras.mods.definitions(masks.mods)},
                                config, target, batches * heads * tiles, SurveyConfig::kWarps * kWarpSize,
                                SurveyConfig::kSharedBytes, {.cluster = 1, .resident = 2}),
                    tiles,
                    heads,
                    members,
                    {nullptr, batches > 1 ? heads * head_words : 0, by_head ? head_words : 0, words}};
}

}  // namespace fmha
