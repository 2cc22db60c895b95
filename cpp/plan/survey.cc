#include "plan/survey.h"

#include <algorithm>

namespace fmha {
namespace {

constexpr int kFewestHeldRows = 64;

i64 surveyed_batches(const AttentionProblem& problem) {
  const ExtraShapes& extras = problem.extras;
  return extras.segments || extras.bounds || extras.mask.batches > 1 ? problem.batches : 1;
}

}  // namespace

i64 block_list_bytes(const AttentionProblem& problem) {
  if (!problem.features().surveyed()) return 0;
  const auto words = [](int held, int walked) {
    return i64(ceil_div(held, kFewestHeldRows)) * block_list::words(walked);
  };
  return surveyed_batches(problem) * problem.extras.mask.heads * sizeof(int) *
         std::max(words(problem.queries, problem.keys), words(problem.keys, problem.queries));
}

std::optional<SurveyPlan> plan_survey(const AttentionProblem& problem, bool holds_keys, int held_rows,
                                      const Target& target) {
  const Features features = problem.features();
  if (!features.surveyed()) return std::nullopt;
  if (held_rows < kFewestHeldRows) throw std::logic_error("the lists outgrow the scratch memory");
  const int tiles = ceil_div(holds_keys ? problem.keys : problem.queries, held_rows);
  const int words = block_list::words(holds_keys ? problem.queries : problem.keys);
  // A tile of keys visits a block for all the query heads of its group, or for none.
  const bool by_head = problem.extras.mask.heads > 1;
  const int members = by_head && holds_keys ? problem.group() : 1,
            heads = problem.extras.mask.heads / members;
  const i64 batches = surveyed_batches(problem), head_words = i64(tiles) * words;
  Features masks{};
  masks.bounds = features.bounds, masks.segments = features.segments, masks.mask = features.mask;
  const ConfigText config = ConfigText("SurveyConfig").set("features", masks).set("holds_keys", holds_keys);
  return SurveyPlan{
      instantiate({"attention_survey", "attention/survey.h", "Survey"}, config, target,
                  batches * heads * tiles, SurveyConfig::kWarps * kWarpSize, SurveyConfig::kSharedBytes),
      tiles,
      heads,
      members,
      {nullptr, batches > 1 ? heads * head_words : 0, by_head ? head_words : 0, words}};
}

}  // namespace fmha
