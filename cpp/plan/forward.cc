#include "plan/forward.h"

#include "plan/sm90.h"
#include "plan/warp.h"

namespace fmha {

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  const TiledKernel tiled =
      choice.family == Family::kSm90 ? sm90_forward(problem, choice.target) : warp_forward(problem, choice);
  const TileGrid grid{.tiles = ceil_div(problem.queries, tiled.held_rows),
                      .heads = int(problem.query_heads),
                      .batches = int(problem.batches),
                      .longest = problem.causal ? TileGrid::Longest::kLast : TileGrid::Longest::kAllEqual,
                      .sharing_heads = problem.group(),
                      .walked_bytes = problem.keys * problem.key_and_value_bytes()};
  return {choice.family, schedule_kernel(tiled, grid, device, choice.target)};
}

}  // namespace fmha
