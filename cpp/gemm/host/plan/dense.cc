#include "gemm/host/plan/dense.h"

#include <algorithm>
#include <limits>

namespace fmha {
namespace {

struct TileSize {
  int rows, columns;
};

DenseOperand dense_operand(const DenseProblem& problem, i64 all_lines, int mn, bool mn_major) {
  const i64 row_bytes = (mn_major ? all_lines : problem.k) * bytes_of(problem.dtype);
  const int copy_bytes = access_bytes(int(row_bytes % 16 + 16));  // `row_bytes` may not fit an int.
  return {mn, swizzle::kRowBytes / bytes_of(problem.dtype), mn_major, copy_bytes};
}

DenseConfig dense_config(const DenseProblem& p, Atom atom, TileSize tile) {
  return {.dtype = p.dtype,
          .atom = atom,
          .a = dense_operand(p, p.rows, tile.rows, p.transpose_a),
          .b = dense_operand(p, p.columns, tile.columns, !p.transpose_b),
          .stages = 2,
          .epilogue = {p.result_dtype, p.scales_rows, p.scales_columns, p.addend_dtype.has_value(),
                       p.addend_dtype.value_or(p.result_dtype),
                       p.columns % 8 == 0   ? 8
                       : p.columns % 2 == 0 ? 2
                                            : 1},
          .batch_runs = p.batch_runs};
}

Needs needs_of(const DenseProblem& problem) {
  const DenseConfig config = dense_config(problem, {}, {});
  const bool suits_sm90 =
      bytes_of(problem.dtype) == 2 && least(config.a.copy_bytes, config.b.copy_bytes) == 16;
  return {problem.dtype,
          problem.full_precision,
          problem.forced,
          problem.misaligned,
          {{&kSm90, suits_sm90,
            suits_sm90 ? "and the values are 16-bit, in aligned rows"
                       : "the sm90 kernel takes float16 and bfloat16, in rows of a multiple of 8 values"}}};
}

i64 count_tiles(const DenseProblem& problem, TileSize tile) {
  return problem.batches * ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns);
}

// The largest first. An atom's own operands leave a thread registers for only so many sums.
std::vector<TileSize> tile_sizes(const DenseProblem& problem, const Choice& choice) {
  if (choice.family == &kSm90) return {{128, 256}, {128, 128}, {128, 64}};
  const bool is_lean =
      choice.atom == Atom::kAmpere || choice.atom == Atom::kTuring || choice.atom == Atom::kTf32;
  const int most_sums =
      (is_lean ? 128 : 64) * DenseConfig::kThreads / (problem.dtype == DType::kFloat64 ? 2 : 1);
  std::vector<TileSize> sizes{{256, 128}, {128, 128}, {128, 64}, {64, 64}};
  std::erase_if(sizes, [&](TileSize tile) { return tile.rows * tile.columns > most_sums; });
  return sizes;
}

// A tile's time is that of its products, and of loads that go with its edges.
DenseConfig choose_dense(const DenseProblem& problem, const Choice& choice, const Device& device) {
  constexpr int kEdgeCost = 32, kMostStages = 4;
  const bool is_asynchronous = choice.target.instruction_set >= 80;
  const int room = choice.target.shared_bytes - (choice.family == &kSm90 ? sm90::kControlBytes : 0);
  DenseConfig best{};
  i64 least_time = std::numeric_limits<i64>::max();
  for (const TileSize tile : tile_sizes(problem, choice)) {
    DenseConfig config = dense_config(problem, choice.atom, tile);
    // int8 fills only half a slab with the smallest tile's lines, so on the oldest GPUs depth must give way.
    if (config.a.mn_major && config.b.mn_major && !is_asynchronous && 2 * config.stage_bytes() > room)
      config.a.k = config.b.k /= 2;
    config.stages = least(room / config.stage_bytes(), is_asynchronous ? kMostStages : 2);
    const i64 waves = (count_tiles(problem, tile) + device.multiprocessors - 1) / device.multiprocessors;
    const i64 time = waves * (tile.rows * tile.columns + kEdgeCost * (tile.rows + tile.columns));
    if (config.stages >= 2 + is_asynchronous && time < least_time) least_time = time, best = config;
  }
  require(best.stages > 0, "no dense kernel fits this GPU's shared memory");
  return best;
}

}  // namespace

void check_supported(const DenseProblem& p) {
  constexpr i64 kMostSize = 1 << 30;
  require(std::min({p.batches, p.rows, p.columns, p.k}) > 0, "the CUDA kernels take no empty array");
  require(p.dtype != DType::kInt32 && p.result_dtype != DType::kInt8, "gemm's kernels take no such dtypes");
  const i64 size = std::max({p.batches, p.rows, p.columns, p.k});
  require(size <= kMostSize, "gemm's kernels take sizes up to 2^30, but got " + std::to_string(size));
  require(double(p.batches) * ceil_div(p.rows, 64) * ceil_div(p.columns, 64) <= kMostSize,
          "gemm's kernels take a result of up to 2^30 tiles of 64 x 64");
  check_forced(needs_of(p));
}

DensePlan plan_dense(const DenseProblem& problem, const Device& device) {
  check_supported(problem);
  const Choice choice = dispatch(needs_of(problem), device);
  const DenseConfig config = choose_dense(problem, choice, device);
  // The tiles that run together make a patch that is about square, and share its rows and columns in L2.
  constexpr int kPatchRows = 2048;
  const Schedule schedule{.tiles = ceil_div(problem.columns, config.b.mn),
                          .heads = ceil_div(problem.rows, config.a.mn),
                          .batches = int(problem.batches),
                          .section = least(kPatchRows / config.a.mn, ceil_div(problem.rows, config.a.mn)),
                          .closing_section = 0,
                          .last_tile_first = false};
  const int slots_bytes = config.stages * config.stage_bytes();
  return {choice, config, schedule,
          choice.family == &kSm90
              ? instantiate({"dense_gemm_sm90", "gemm/sm90/dense.h", "DenseGemmSm90", source_of(config)},
                            choice.target, least(schedule.size(), device.multiprocessors),
                            sm90::threads(config.kConsumers), slots_bytes + sm90::kControlBytes)
              : instantiate({"dense_gemm_warp", "gemm/warp/dense.h", "DenseGemmWarp", source_of(config)},
                            choice.target, schedule.size(), config.kThreads, slots_bytes)};
}

}  // namespace fmha
