#include "gemm/host/quantized_problem.h"

#include <algorithm>

namespace fmha {
namespace {

Needs needs_of(const QuantizedProblem& problem) {
  return {problem.dtype,
          false,
          problem.forced,
          problem.misaligned,
          {{&kSm90, true, "and the values are 16-bit"}}};
}

}  // namespace

WeightFormat QuantizedProblem::format() const {
  return {
      bits,     has_table, has_offsets, scale_dtype, block_size ? int(block_size) : WeightFormat::kWholeRow,
      int(skew)};
}

i64 QuantizedProblem::tiles(int tile_m, int tile_n) const {
  return batches * ceil_div(m, tile_m) * ceil_div(n, tile_n);
}

void check_supported(const QuantizedProblem& p) {
  using std::to_string;
  require(bytes_of(p.dtype) == 2,
          "the product's kernels take float16 and bfloat16, but got float32 or another dtype");
  require(p.scale_dtype <= DType::kFloat32, "scales must be float16, bfloat16 or float32");
  require(std::min({p.batches, p.m, p.k, p.n}) > 0, "the CUDA kernels take no empty array");
  const i64 size = std::max({p.batches, p.m, p.k, p.n, p.block_size});
  require(size <= WeightFormat::kWholeRow,
          "the product's kernels take sizes up to 2^30, but got " + to_string(size));
  require(p.bits == 4 || p.bits == 8, "codes must have 4 or 8 bits, but got " + to_string(p.bits));
  require(!p.has_table || !p.has_offsets, "a weight with a table cannot have offsets");
  require(p.format().block_size >= 16,
          "blocks must have 16 inputs or more, but got " + to_string(p.block_size));
  require(p.skew == 0 || (p.skew > 0 && p.skew < p.block_size && p.block_size <= 1 << 16),
          "blocks that straddle rows can have up to 65536 inputs, but got " + to_string(p.block_size));
  check_forced(needs_of(p));
}

Choice dispatch(const QuantizedProblem& problem, const Device& device) {
  check_supported(problem);
  return dispatch(needs_of(problem), device);
}

}  // namespace fmha
