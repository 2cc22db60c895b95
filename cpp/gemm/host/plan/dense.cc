#include <limits>

#include "gemm/host/plan/family.h"

namespace fmha {
namespace {

// The warp family multiplies FP8 values as float16 ones.
Needs needs_of(const DenseProblem& p) {
  return {p.is_float8() ? DType::kFloat16 : p.a_dtype, p.full_precision, p.forced, p.misaligned,
          matmul_verdicts(&MatmulFamily::dense, p)};
}

}  // namespace

DenseConfig DenseProblem::config(Atom atom, TileShape tile) const {
  const auto operand = [&](DType dtype, i64 mn, int tile_mn, bool mn_major) {
    const i64 row_bytes = (mn_major ? mn : k) * bytes_of(dtype);
    const int copy_bytes = access_bytes(int(row_bytes % 16 + 16));  // `row_bytes` may not fit an int.
    return DenseOperand{dtype, tile_mn, swizzle::kRowBytes / bytes_of(dtype), mn_major, copy_bytes};
  };
  const int vector_width = n % 8 == 0 ? 8 : n % 2 == 0 ? 2 : 1;
  return {.atom = atom,
          .a = operand(a_dtype, m, tile.m, transpose_a),
          .b = operand(b_dtype, n, tile.n, !transpose_b),
          .stages = 2,
          .epilogue = {result_dtype, scales_rows, scales_columns, addend_dtype.has_value(),
                       addend_dtype.value_or(result_dtype), one_column_scale, one_addend_row,
                       one_addend_column, vector_width},
          .batch_runs = batch_runs};
}

// An L2 swizzle: the tiles that run together form a patch that is about square, and share A and B in L2.
Schedule DenseProblem::schedule(const DenseConfig& config) const {
  constexpr int kPatchM = 2048;
  return {.tiles = ceil_div(n, config.b.mn),
          .heads = ceil_div(m, config.a.mn),
          .batches = int(batches),
          .section = least(kPatchM / config.a.mn, ceil_div(m, config.a.mn)),
          .closing_section = 0,
          .last_tile_first = false};
}

void check_supported(const DenseProblem& p) {
  constexpr i64 kMostSize = 1 << 30;
  require(std::min({p.batches, p.m, p.n, p.k}) > 0, "the CUDA kernels take no empty array");
  const bool operands_agree = p.is_float8() ? p.b_dtype >= DType::kFloat8E4M3 : p.b_dtype == p.a_dtype;
  require(operands_agree && p.a_dtype != DType::kInt32 && bytes_of(p.result_dtype) > 1,
          "gemm's kernels take no such dtypes");
  const i64 size = std::max({p.batches, p.m, p.n, p.k});
  require_for_kernels(size <= kMostSize,
                      "gemm's kernels take sizes up to 2^30, but got " + std::to_string(size));
  require_for_kernels(double(p.batches) * ceil_div(p.m, 64) * ceil_div(p.n, 64) <= kMostSize,
                      "gemm's kernels take a result of up to 2^30 tiles of 64 x 64");
  check_forced(needs_of(p));
}

DensePlan plan_dense(const DenseProblem& problem, const Device& device) {
  check_supported(problem);
  Choice choice = dispatch(needs_of(problem), device);
  if (problem.is_float8() && choice.family == &kWarp)
    choice.reason += "; FP8 values are widened to 16 bits, and multiplied as float16";
  return matmul_family(choice).dense.plan(problem, choice, device);
}

// A tile's MMAs take time in proportion to its area, and its loads in proportion to its edges.
DenseConfig fastest_config(const DenseProblem& problem, const Choice& choice, const Device& device,
                           const std::vector<TileShape>& tiles, int room, int most_stages) {
  constexpr int kEdgeCost = 32;
  const bool is_asynchronous = choice.target.instruction_set >= 80;
  DenseConfig best{};
  i64 least_time = std::numeric_limits<i64>::max();
  for (const TileShape tile : tiles) {
    DenseConfig config = problem.config(choice.atom, tile);
    // The smallest MN-major 8-bit tile leaves half of its slab unused, so on the oldest GPUs K must shrink.
    if (config.a.mn_major && config.b.mn_major && !is_asynchronous && 2 * config.stage_bytes() > room)
      config.a.k = config.b.k /= 2;
    config.stages = least(room / config.stage_bytes(), is_asynchronous ? most_stages : 2);
    const i64 count = problem.batches * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n);
    const i64 waves = (count + device.multiprocessors - 1) / device.multiprocessors;
    const i64 time = waves * (tile.m * tile.n + kEdgeCost * (tile.m + tile.n));
    if (config.stages >= 2 + is_asynchronous && time < least_time) least_time = time, best = config;
  }
  require(best.stages > 0, "no dense kernel fits this GPU's shared memory");
  return best;
}

}  // namespace fmha
