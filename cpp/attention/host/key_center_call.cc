#include "attention/host/key_center_call.h"

#include "attention/host/key_center.h"
#include "attention/params/key_center.h"
#include "host/launch.h"

namespace fmha {

void attention_key_center(const Call& call, const KeyCenterOptions& options) {
  call.require_separate_results(2);
  const Array &key = call.operands.at(0), &centers = call.results.at(0);
  require(key.present() && key.dtype() <= DType::kFloat32 && options.reach > 0,
          "the keys must be floats, and not empty");
  const int keys = key.last(3), reach = std::min<i64>(keys, options.reach), groups = key_groups(reach);
  const KeyCenterProblem problem{key.dtype(), key.size() / keys / key.last(1), key.last(1), groups,
                                 call.misaligned({0})};
  const KeyCenterPlan& plan = planned<plan_key_center>(call, problem);
  if (call.only_loads) return;

  centers.require_bytes(key.bytes() / keys);
  launch(plan.kernel, call.stream,
         KeyCenterParams{.key = key.data,
                         .seen = call.operands.at(1).holding<bool>(problem.heads * keys),
                         .centers = centers.aligned(),
                         .flags = call.results.at(1).holding<bool>(problem.heads),
                         .extents = {keys, int(key.last(2))},
                         .reach = reach,
                         .groups = groups,
                         .group_size = ceil_div(reach, groups)});
}

}  // namespace fmha
