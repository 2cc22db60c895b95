// Which dense GEMMs the sm90 kernel takes, their tile sizes, and their launch.
#include "gemm/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {

Verdict sm90_dense_verdict(const DenseProblem& problem) {
  const DenseConfig config = problem.config({}, {});
  if (bytes_of(problem.dtype) == 2 && least(config.a.copy_bytes, config.b.copy_bytes) == 16)
    return {&kSm90, true, "and the values are 16-bit, in aligned rows"};
  return {&kSm90, false, "the sm90 kernel takes float16 and bfloat16, in rows of a multiple of 8 values"};
}

DensePlan plan_sm90_dense(const DenseProblem& problem, const Choice& choice, const Device& device) {
  const DenseConfig config = fastest_config(problem, choice, device, {{128, 256}, {128, 128}, {128, 64}},
                                            choice.target.shared_bytes - sm90::kControlBytes);
  const Schedule schedule = problem.schedule(config);
  return {
      choice, config, schedule,
      instantiate({"dense_gemm_sm90", "gemm/sm90/dense.h", "DenseGemmSm90", source_of(config)}, choice.target,
                  least(schedule.size(), device.multiprocessors), sm90::threads(config.kConsumers),
                  config.stages * config.stage_bytes() + sm90::kControlBytes)};
}

void launch_sm90_dense(const Call& call, const DensePlan& plan, const DenseParams<GlobalMatrix>& params) {
  const Box a_box = plan.config.a.box(plan.config.dtype), b_box = plan.config.b.box(plan.config.dtype);
  launch(plan.kernel, call.stream,
         DenseParams<MappedMatrix>{mapped(params.a, a_box), mapped(params.b, b_box), params.job});
}

}  // namespace fmha
