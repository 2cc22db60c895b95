#include <cmath>

#include "gemm/host/plan/eight_bit.h"
#include "gemm/host/plan/family.h"

namespace fmha {
namespace {

constexpr int kUsualOutputs = swizzle::kRowBytes;  // Of the weight, in a stage.

Needs needs_of(const QuantizedProblem& p) {
  return {p.dtype, false, p.forced, p.misaligned, matmul_verdicts(&MatmulFamily::quantized, p)};
}

i64 bytes_per_split(const QuantizedProblem& problem) { return problem.tiles(2, 2) * sizeof(AccumVector); }

KernelPlan plan_reorder(const QuantizedProblem& p, const Device& device, const Target& target) {
  constexpr int kParts = 4;
  const i64 rows = p.batches * p.m;
  const bool has_idle_sms = rows * kParts <= device.multiprocessors;
  const ReorderConfig config{.scatters = p.transposed,
                             .vectors = ceil_div(p.inputs(), ReorderConfig::kStepColumns),
                             .parts = has_idle_sms && !p.transposed ? kParts : 1,
                             .batch_runs = p.batch_runs};
  return instantiate(
      {"quantized_matmul_reorder", "gemm/auxiliary/reorder.h", "ReorderColumns", source_of(config)}, target,
      rows * config.parts, config.kThreads, config.vectors * config.kStepColumns * sizeof(u16),
      {.start = p.transposed ? Start::kEarly : Start::kAfterPrevious});
}

}  // namespace

std::vector<KernelPlan> QuantizedPlan::kernels() const {
  std::vector all{matmul};
  for (const auto& other : {split_k_reduce, reorder, rounding}) {
    if (other) all.push_back(*other);
  }
  return all;
}

WeightFormat QuantizedProblem::format() const {
  const int block = block_size ? int(block_size) : WeightFormat::kWholeRow;
  return {codec, bits, scale_dtype, block, int(skew)};
}

int QuantizedProblem::usual_rows() const {
  if (!groups) return int(m);
  const double mean = double(m) / groups;
  return least(int(mean + 2 * std::sqrt(mean)) + 1, int(m));
}

int QuantizedProblem::tiles_along_m(int tile_m) const {
  // Each run of rows can start a tile: the groups, and the rows before and after them.
  const int runs = groups ? int(std::min(groups + 2, m)) : 1;
  return runs + (int(m) - runs) / tile_m;
}

// Tiles that run together should share their rows of x, and their columns of the weight, through L2.
Schedule QuantizedProblem::schedule(const QuantizedTiling& tiling) const {
  constexpr int kSectionM = 2048;
  const int rows = least(int(m / std::max<i64>(groups, 1)), kSectionM);
  return {.tiles = ceil_div(n, tiling.n * tiling.blocks_together()),
          .heads = tiles_along_m(tiling.m),
          .batches = int(batches),
          .section = greatest(ceil_div(rows, tiling.m), 1),
          .closing_section = 0,
          .last_tile_first = false};
}

void check_supported(const QuantizedProblem& p) {
  using std::to_string;
  require_for_kernels(
      bytes_of(p.dtype) == 2,
      "quantized_matmul's kernels take float16 and bfloat16, but got float32 or another dtype");
  const bool has_small_scales = p.codec == Codec::kMxfp4 || p.codec == Codec::kNvfp4;
  require(has_small_scales ? p.scale_dtype == DType::kInt8 : p.scale_dtype <= DType::kFloat32,
          "scales must be float16, bfloat16 or float32, or bytes for 4-bit floats");
  require(std::min({p.batches, p.m, p.n, p.k}) > 0, "the CUDA kernels take no empty array");
  const i64 size = std::max({p.batches * std::max<i64>(p.groups, 1), p.m, p.n, p.k, p.block_size});
  require_for_kernels(size <= WeightFormat::kWholeRow,
                      "quantized_matmul's kernels take sizes up to 2^30, but got " + to_string(size));
  require(p.bits == 4 || p.bits == 8, "codes must have 4 or 8 bits, but got " + to_string(p.bits));
  require_for_kernels(!p.groups || p.m <= RaggedGroups::kMostRows,
                      "quantized_ragged_dot's kernels take up to 2^25 rows, but got " + to_string(p.m));
  require_for_kernels(double(p.batches) * p.tiles_along_m(16) * ceil_div(p.n, 64) <= WeightFormat::kWholeRow,
                      "quantized_matmul's kernels take a result of up to 2^30 tiles of 16 x 64");
  require(p.format().block_size >= 16,
          "blocks must have 16 inputs or more, but got " + to_string(p.block_size));
  require_for_kernels(
      p.skew == 0 || (p.skew > 0 && p.skew < p.block_size && p.block_size <= 1 << 16),
      "blocks that straddle rows can have up to 65536 inputs, but got " + to_string(p.block_size));
  require(!p.has_order || (!p.groups && p.inputs() % ReorderConfig::kVectorColumns == 0 &&
                           p.inputs() <= ReorderConfig::kMostColumns),
          "the kernels take an input order only for a multiple of 8 inputs, up to " +
              to_string(ReorderConfig::kMostColumns) + ", and without groups");
  check_forced(needs_of(p));
}

i64 quantized_scratch_bytes(QuantizedProblem problem) {
  check_supported(problem);
  problem.scratch_bytes = 1ll << 62;
  const int splits = most_global_k_splits(problem);
  const bool may_round = problem.eight_bit && obstacle_to_8_bits(problem).empty();
  return std::max(splits == 1 ? 0 : splits * bytes_per_split(problem),
                  may_round ? rounded_bytes(problem) : 0);
}

QuantizedPlan plan_quantized(const QuantizedProblem& problem, const Device& device) {
  check_supported(problem);
  const Choice choice = dispatch(needs_of(problem), device);
  const std::string obstacle = choice.family != &kSm90 ? "only the sm90 kernels multiply in 8 bits"
                               : !obstacle_to_8_bits(problem).empty() ? obstacle_to_8_bits(problem)
                               : problem.scratch_bytes < rounded_bytes(problem)
                                   ? "the call has no scratch memory for the rounded x"
                                   : "";
  QuantizedProblem allowed = problem;
  allowed.eight_bit &= obstacle.empty();
  QuantizedPlan plan = matmul_family(choice).quantized.plan(allowed, choice, device);
  if (plan.tiling.is_8bit()) {
    plan.rounding = plan_rounding(problem, choice.target);
    plan.choice.reason += std::string("; it multiplies in 8 bits, as ") +
                          (plan.tiling.mma_dtype == DType::kInt8 ? "int8" : "FP8");
  } else if (problem.eight_bit) {
    plan.choice.reason +=
        "; it multiplies in 16 bits, because " +
        (obstacle.empty() ? "at this size, rounding x would take longer than 8 bits save" : obstacle);
  }
  if (problem.has_order) plan.reorder = plan_reorder(problem, device, choice.target);
  return plan;
}

QuantizedTiling base_tiling(const QuantizedProblem& problem, int tile_m, int tile_k) {
  return {.dtype = problem.dtype,
          .mma_dtype = problem.dtype,
          .format = problem.format(),
          .transposed = problem.transposed,
          .ragged = problem.groups > 0,
          .odd_n = problem.n % 2 == 1,
          .one_tile_high = problem.batches == 1 && !problem.groups && problem.m <= tile_m,
          .m = tile_m,
          .n = kUsualOutputs,
          .k = problem.transposed ? kUsualOutputs : tile_k,
          .slices = 1,
          .stages = 2,
          .table_copies = kWarpSize,
          .batch_runs = problem.batch_runs};
}

int most_global_k_splits(const QuantizedProblem& problem) {
  constexpr i64 kEnoughBlocks = 256, kLeastK = 256;
  if (problem.groups) return 1;
  const i64 needed = kEnoughBlocks / problem.tiles(128, kUsualOutputs);
  const i64 worthwhile = problem.k / std::max(kLeastK, 128 * problem.m / problem.bits);
  const i64 fitting = problem.scratch_bytes / bytes_per_split(problem);
  return int(std::max<i64>(1, std::min({needed, worthwhile, fitting})));
}

}  // namespace fmha
