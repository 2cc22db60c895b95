// The sm90 family's row: which matmuls it takes, their tile sizes, and their launches.
#include "gemm/host/plan/family.h"
#include "gemm/host/plan/sm90_quantized.h"
#include "host/launch.h"

namespace fmha {
namespace {

MappedMatrix mapped(const GlobalMatrix& x, Box box) {
  if (!x.data) return {};
  return {runtime::make_tensor_map(x.data, {x.batches.batches(), x.rows, 1, x.columns}, box), x.batches};
}

Verdict sm90_quantized_verdict(const QuantizedProblem&) {
  return {&kSm90, true, "and the values are 16-bit"};
}

QuantizedPlan plan_sm90_quantized(const QuantizedProblem& problem, const Choice& choice,
                                  const Device& device) {
  Sm90QuantizedConfig config = choose_sm90_quantized(problem, device);
  config.follows_gather = problem.has_order && !problem.transposed;
  const Schedule schedule = problem.schedule(config.tiling);
  const i64 blocks = config.has_partial_sums()
                         ? i64(schedule.size()) * config.k_splits
                         : least(schedule.size(), device.multiprocessors * config.blocks_per_sm);
  const int halved = halved_tiles(config, problem, device);
  return {choice,
          config.tiling,
          schedule,
          config.k_splits,
          halved,
          instantiate(
              {"quantized_matmul_sm90", "gemm/sm90/quantized.h", "QuantizedMatmulSm90", source_of(config)},
              choice.target, blocks, sm90::threads(config.kConsumers), config.shared_bytes(),
              {config.k_splits, config.blocks_per_sm,
               config.follows_gather ? Start::kOverlapping : Start::kAfterPrevious})};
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

}  // namespace

const MatmulFamily kSm90Matmul{
    .family = &kSm90,
    .quantized = {sm90_quantized_verdict, plan_sm90_quantized, launch_sm90_quantized},
    .dense = {sm90_dense_verdict, plan_sm90_dense, launch_sm90_dense}};

}  // namespace fmha
