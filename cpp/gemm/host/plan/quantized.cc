#include "gemm/host/plan/family.h"

namespace fmha {
namespace {

Needs needs_of(const QuantizedProblem& p) {
  return {p.dtype, false, p.forced, p.misaligned, matmul_verdicts(&MatmulFamily::quantized, p)};
}

i64 bytes_per_split(const QuantizedProblem& problem) {
  return problem.tiles(1, kEpilogueWidth) * kEpilogueWidth * sizeof(float);
}

}  // namespace

WeightFormat QuantizedProblem::format() const {
  const int block = block_size ? int(block_size) : WeightFormat::kWholeRow;
  return {bits, has_table, has_offsets, scale_dtype, block, int(skew)};
}

void check_supported(const QuantizedProblem& p) {
  using std::to_string;
  require(bytes_of(p.dtype) == 2,
          "quantized_matmul's kernels take float16 and bfloat16, but got float32 or another dtype");
  require(p.scale_dtype <= DType::kFloat32, "scales must be float16, bfloat16 or float32");
  require(std::min({p.batches, p.m, p.n, p.k}) > 0, "the CUDA kernels take no empty array");
  const i64 size = std::max({p.batches, p.m, p.n, p.k, p.block_size});
  require(size <= WeightFormat::kWholeRow,
          "quantized_matmul's kernels take sizes up to 2^30, but got " + to_string(size));
  require(p.bits == 4 || p.bits == 8, "codes must have 4 or 8 bits, but got " + to_string(p.bits));
  require(!p.has_table || !p.has_offsets, "a weight with a table cannot have offsets");
  require(p.format().block_size >= 16,
          "blocks must have 16 inputs or more, but got " + to_string(p.block_size));
  require(p.skew == 0 || (p.skew > 0 && p.skew < p.block_size && p.block_size <= 1 << 16),
          "blocks that straddle rows can have up to 65536 inputs, but got " + to_string(p.block_size));
  check_forced(needs_of(p));
}

i64 quantized_scratch_bytes(QuantizedProblem problem) {
  check_supported(problem);
  problem.scratch_bytes = 1ll << 62;
  const int splits = most_global_k_splits(problem);
  return splits == 1 ? 0 : splits * bytes_per_split(problem);
}

QuantizedPlan plan_quantized(const QuantizedProblem& problem, const Device& device) {
  check_supported(problem);
  const Choice choice = dispatch(needs_of(problem), device);
  return matmul_family(choice).quantized.plan(problem, choice, device);
}

QuantizedTiling base_tiling(const QuantizedProblem& problem, int tile_m, int tile_k) {
  return {.dtype = problem.dtype,
          .format = problem.format(),
          .transposed = problem.transposed,
          .m = tile_m,
          .n = QuantizedTiling::kOutputs,
          .k = problem.transposed ? QuantizedTiling::kOutputs : tile_k,
          .groups = 1,
          .stages = 2,
          .table_copies = kWarpSize,
          .batch_runs = problem.batch_runs};
}

void add_stages(QuantizedTiling& tiling, int most, int shared_bytes) {
  for (tiling.stages = most; tiling.stages > 2 && tiling.shared_bytes() > shared_bytes;) --tiling.stages;
}

int most_global_k_splits(const QuantizedProblem& problem) {
  constexpr i64 kEnoughBlocks = 256, kLeastK = 256;
  const i64 needed = kEnoughBlocks / problem.tiles(128, QuantizedTiling::kOutputs);
  const i64 worthwhile = problem.k / std::max(kLeastK, 128 * problem.m / problem.bits);
  const i64 fitting = problem.scratch_bytes / bytes_per_split(problem);
  return int(std::max<i64>(1, std::min({needed, worthwhile, fitting})));
}

}  // namespace fmha
