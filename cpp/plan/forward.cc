#include "plan/forward.h"

#include "plan/sm90.h"
#include "plan/warp.h"

namespace fmha {

i64 forward_scratch_bytes(const AttentionProblem& problem) {
  check_supported(problem);
  return kForwardSurveyOffset + survey_bytes(problem);
}

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  const TiledKernel tiled =
      choice.family == Family::kSm90 ? sm90_forward(problem, choice.target) : warp_forward(problem, choice);
  const TileGrid grid{.tiles = ceil_div(problem.queries, tiled.held_rows),
                      .heads = int(problem.query_heads),
                      .batches = int(problem.batches),
                      .longest = longest_tile(problem, false),
                      .sharing_heads = problem.group(),
                      .walked_bytes = problem.keys * problem.key_and_value_bytes()};
  ForwardPlan plan{choice.family, schedule_kernel(tiled, grid, device, choice.target)};
  plan.scheduled.survey = plan_survey(problem, false, tiled.held_rows, choice.target);
  return plan;
}

}  // namespace fmha
