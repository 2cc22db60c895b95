#include "gemm/host/plan/quantized.h"

#include <algorithm>

#include "gemm/host/quantized_tiling.h"

namespace fmha {
namespace {

i64 part_bytes(const QuantizedProblem& problem) {
  return problem.tiles(1, kEpilogueWidth) * kEpilogueWidth * sizeof(float);
}

// Partial sums go through memory, so they must stay small beside the codes.
int most_parts(const QuantizedProblem& problem) {
  constexpr i64 kEnoughBlocks = 256, kLeastDepth = 256;
  const i64 worthwhile = problem.k / std::max(kLeastDepth, 128 * problem.m / problem.bits);
  return int(std::max<i64>(1, std::min({kEnoughBlocks / problem.tiles(128, QuantizedTiling::kOutputs),
                                        worthwhile, problem.scratch_bytes / part_bytes(problem)})));
}

QuantizedPlan plan_sm90(const QuantizedProblem& problem, const Device& device, const Choice& choice) {
  const Sm90QuantizedConfig config = sm90_product(problem, device);
  const i64 blocks = problem.tiles(config.tiling.m, config.tiling.n) * config.k_splits;
  return {choice,
          config.tiling,
          config.k_splits,
          instantiate(
              {"quantized_matmul_sm90", "gemm/sm90/quantized.h", "QuantizedMatmulSm90", source_of(config)},
              choice.target, blocks, sm90::threads(config.kConsumers), config.shared_bytes(),
              {config.k_splits, config.blocks_per_sm}),
          {}};
}

QuantizedPlan plan_warp(const QuantizedProblem& problem, const Device& device, const Choice& choice) {
  const Target& target = choice.target;
  const WarpQuantizedConfig config = warp_product(problem, choice);
  const QuantizedTiling& tiling = config.tiling;
  const int k_splits =
      std::clamp<i64>(device.multiprocessors / problem.tiles(tiling.m, tiling.n), 1, most_parts(problem));
  QuantizedPlan plan{
      choice,
      tiling,
      k_splits,
      instantiate(
          {"quantized_matmul_warp", "gemm/warp/quantized.h", "QuantizedMatmulWarp", source_of(config)},
          target, problem.tiles(tiling.m, tiling.n) * k_splits, config.threads(), tiling.shared_bytes()),
      {}};
  if (k_splits > 1) {
    plan.split_k_reduce =
        instantiate({"quantized_matmul_split_k_reduce", "gemm/epilogue/split_k_reduce.h",
                     "GlobalSplitKReduce", source_of(tiling)},
                    target, problem.tiles(1, kSplitKReduceThreads * kEpilogueWidth), kSplitKReduceThreads, 0);
  }
  return plan;
}

}  // namespace

std::vector<KernelPlan> QuantizedPlan::kernels() const {
  std::vector<KernelPlan> all{product};
  if (split_k_reduce) all.push_back(*split_k_reduce);
  return all;
}

i64 product_scratch_bytes(QuantizedProblem problem) {
  check_supported(problem);
  problem.scratch_bytes = 1ll << 62;
  const int k_splits = most_parts(problem);
  return k_splits == 1 ? 0 : k_splits * part_bytes(problem);
}

QuantizedPlan plan_product(const QuantizedProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  return choice.family == &kSm90 ? plan_sm90(problem, device, choice) : plan_warp(problem, device, choice);
}

}  // namespace fmha
