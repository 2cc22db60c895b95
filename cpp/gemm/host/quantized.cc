#include "gemm/host/quantized.h"

#include <algorithm>

#include "gemm/host/quantized_tiling.h"

namespace fmha {
namespace {

i64 part_bytes(const ProductProblem& problem) {
  return problem.tiles(1, kResultRun) * kResultRun * sizeof(float);
}

// Partial sums go through memory, so they must stay small beside the codes.
int most_parts(const ProductProblem& problem) {
  constexpr i64 kEnoughBlocks = 256, kLeastDepth = 256;
  const i64 worthwhile = problem.depth / std::max(kLeastDepth, 128 * problem.tokens / problem.bits);
  return int(std::max<i64>(1, std::min({kEnoughBlocks / problem.tiles(128, GemmTiling::kOutputs), worthwhile,
                                        problem.scratch_bytes / part_bytes(problem)})));
}

ProductPlan plan_sm90(const ProductProblem& problem, const Device& device, const Choice& choice) {
  const Sm90GemmConfig config = sm90_product(problem, device);
  const i64 blocks = problem.tiles(config.tiling.tokens, config.tiling.results) * config.parts;
  return {choice,
          config.tiling,
          config.parts,
          instantiate({"quantized_product_sm90", "gemm/sm90/quantized.h", "ProductSm90", source_of(config)},
                      choice.target, blocks, sm90::threads(config.kConsumers), config.shared_bytes(),
                      {config.parts, config.resident}),
          {}};
}

ProductPlan plan_warp(const ProductProblem& problem, const Device& device, const Choice& choice) {
  const Target& target = choice.target;
  const WarpGemmConfig config = warp_product(problem, choice);
  const GemmTiling& tiling = config.tiling;
  const int parts = std::clamp<i64>(device.multiprocessors / problem.tiles(tiling.tokens, tiling.results), 1,
                                    most_parts(problem));
  ProductPlan plan{
      choice,
      tiling,
      parts,
      instantiate({"quantized_product_warp", "gemm/warp/quantized.h", "ProductWarp", source_of(config)},
                  target, problem.tiles(tiling.tokens, tiling.results) * parts, config.threads(),
                  tiling.shared_bytes()),
      {}};
  if (parts > 1) {
    plan.sum_parts = instantiate(
        {"quantized_product_sum_parts", "gemm/epilogue/split_k_reduce.h", "SumParts", source_of(tiling)},
        target, problem.tiles(1, kSumPartsThreads * kResultRun), kSumPartsThreads, 0);
  }
  return plan;
}

}  // namespace

std::vector<KernelPlan> ProductPlan::kernels() const {
  std::vector<KernelPlan> all{product};
  if (sum_parts) all.push_back(*sum_parts);
  return all;
}

i64 product_scratch_bytes(ProductProblem problem) {
  check_supported(problem);
  problem.scratch_bytes = 1ll << 62;
  const int parts = most_parts(problem);
  return parts == 1 ? 0 : parts * part_bytes(problem);
}

ProductPlan plan_product(const ProductProblem& problem, const Device& device) {
  const Choice choice = dispatch(problem, device);
  return choice.family == &kSm90 ? plan_sm90(problem, device, choice) : plan_warp(problem, device, choice);
}

}  // namespace fmha
