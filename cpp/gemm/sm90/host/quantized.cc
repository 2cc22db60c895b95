// The plan and launch of the quantized sm90 kernel.
#include "gemm/host/plan/sm90_quantized.h"
#include "gemm/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {

Verdict sm90_quantized_verdict(const QuantizedProblem&) {
  return {&kSm90, true, "and the values are 16-bit"};
}

QuantizedPlan plan_sm90_quantized(const QuantizedProblem& problem, const Choice& choice,
                                  const Device& device) {
  Sm90QuantizedConfig config = choose_sm90_quantized(problem, device);
  const bool is_8bit = config.tiling.is_8bit();
  const int together = config.tiling.blocks_together();
  config.follows_gather = problem.has_order && !problem.transposed && !is_8bit;
  const Schedule schedule = problem.schedule(config.tiling);
  const int halved = halved_tiles(config, problem, device);
  const i64 blocks =
      config.has_partial_sums()
          ? i64(schedule.size()) * config.k_splits
          : least(schedule.size() + halved, device.multiprocessors * config.blocks_per_sm / together) *
                together;
  return {choice,
          config.tiling,
          schedule,
          config.k_splits,
          halved,
          instantiate(
              {"quantized_matmul_sm90", "gemm/sm90/quantized.h", "QuantizedMatmulSm90", source_of(config)},
              choice.target, blocks, sm90::threads(config.kConsumers), config.shared_bytes(),
              {config.k_splits * together, config.blocks_per_sm,
               config.follows_gather ? Start::kOverlapping
               : is_8bit             ? Start::kEarly
                                     : Start::kAfterPrevious})};
}

void launch_sm90_quantized(const Call& call, const QuantizedPlan& plan, const QuantizedJob& job) {
  const QuantizedTiling& tiling = plan.tiling;
  const auto& [x, codes, scales, extras] = job.operands;
  // TMA loads no more rows than x has. The rest of the stage is stale, but its results are not stored.
  Box x_box = tiling.x_box();
  x_box.rows = least(x_box.rows, job.m);
  launch(plan.matmul, call.stream,
         Sm90QuantizedParams{job,
                             {mapped(x, x_box), mapped(codes, tiling.code_box()),
                              mapped(scales, tiling.scale_box()), mapped(extras, tiling.extra_box())}});
}

}  // namespace fmha
