#include "ffi/key_center.h"

#include "core/key_center.h"
#include "ffi/launch.h"
#include "plan/key_center.h"

namespace fmha {

void attention_key_center(const Call& call, const KeyCenterOptions& options) {
  call.require_separate_results(2);
  const Array &key = call.operands.at(0), &samples = call.operands.at(1), &centers = call.results.at(0);
  require(key.present() && key.dtype() <= DType::kFloat32 && options.reach > 0,
          "the keys must be floats, and not empty");
  const int seen = std::min<i64>(key.last(3), options.reach);
  const KeyCenterProblem problem{.dtype = key.dtype(),
                                 .heads = key.size() / key.last(3) / key.last(1),
                                 .head_dim = key.last(1),
                                 .samples = samples.present() ? samples.last(1) : key_samples(seen),
                                 .misaligned = call.misaligned({0})};
  const KeyCenterPlan& plan = planned<plan_key_center>(call, problem);
  if (call.only_loads) return;

  centers.require_bytes(key.bytes() / key.last(3));
  const int count = problem.samples;
  launch(plan.kernel, call.stream,
         KeyCenterParams{.key = key.data,
                         .centers = centers.aligned(),
                         .samples = samples.holding<int>(problem.heads * count),
                         .extents = {int(key.last(3)), int(key.last(2))},
                         .sample_count = count,
                         .step = (seen - 1) / greatest(count - 1, 1),
                         .last = seen - 1});
}

}  // namespace fmha
