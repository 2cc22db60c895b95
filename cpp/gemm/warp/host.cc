// The warp family's row: its matmuls' tile sizes and launches.
#include <bit>

#include "gemm/host/plan/family.h"
#include "host/launch.h"

namespace fmha {
namespace {

// Starts from what suits a large GPU, and gives up one thing after another until it fits shared memory.
WarpQuantizedConfig choose_warp_quantized(const QuantizedProblem& problem, const Choice& choice) {
  const int most_m = choice.atom == Atom::kAmpere ? 128 : choice.atom == Atom::kTuring ? 64 : 16;
  const int m = least(std::bit_ceil(u32(round_up(problem.usual_rows(), 16))), most_m);
  WarpQuantizedConfig config{base_tiling(problem, m, 512 / problem.bits), choice.atom, 2};
  QuantizedTiling& tiling = config.tiling;
  const auto too_large = [&] { return config.shared_bytes() > choice.target.shared_bytes; };
  tiling.slices = 2;
  if (too_large()) tiling.slices = 1, config.row_tiles = 1;
  if (too_large()) (problem.transposed ? tiling.n : tiling.k) = 64;
  while (too_large() && tiling.m > 16) tiling.m /= 2, tiling.one_tile_high &= problem.m <= tiling.m;
  while (too_large() && tiling.table_copies > 4) tiling.table_copies /= 2;
  if (choice.target.instruction_set >= 80) add_stages(config, 4, choice.target.shared_bytes);
  return config;
}

QuantizedPlan plan_warp_quantized(const QuantizedProblem& problem, const Choice& choice,
                                  const Device& device) {
  const WarpQuantizedConfig config = choose_warp_quantized(problem, choice);
  const QuantizedTiling& tiling = config.tiling;
  const Schedule schedule = problem.schedule(tiling);
  const i64 tiles = schedule.size();
  const int k_splits = std::clamp<i64>(device.multiprocessors / tiles, 1, most_global_k_splits(problem));
  QuantizedPlan plan{choice,
                     tiling,
                     schedule,
                     k_splits,
                     0,
                     instantiate({"quantized_matmul_warp", "gemm/warp/quantized.h", "QuantizedMatmulWarp",
                                  source_of(config)},
                                 choice.target, tiles * k_splits, config.threads(), config.shared_bytes())};
  if (k_splits > 1) {
    plan.split_k_reduce =
        instantiate({"quantized_matmul_split_k_reduce", "gemm/epilogue/split_k_reduce.h",
                     "GlobalSplitKReduce", source_of(tiling)},
                    choice.target, problem.tiles(2, 2 * kSplitKReduceThreads), kSplitKReduceThreads, 0);
  }
  return plan;
}

void launch_warp_quantized(const Call& call, const QuantizedPlan& plan, const QuantizedJob& job) {
  launch(plan.matmul, call.stream, job);
  if (plan.split_k_reduce) launch(*plan.split_k_reduce, call.stream, job);
}

DensePlan plan_warp_dense(const DenseProblem& problem, const Choice& choice, const Device& device) {
  // An atom's fragments leave a thread registers for only so many accumulators.
  const bool is_lean =
      choice.atom == Atom::kAmpere || choice.atom == Atom::kTuring || choice.atom == Atom::kTf32;
  const int most_area =
      (is_lean ? 128 : 64) * DenseConfig::kThreads / (problem.a_dtype == DType::kFloat64 ? 2 : 1);
  std::vector<TileShape> tiles{{256, 128}, {128, 128}, {128, 64}, {64, 64}};
  std::erase_if(tiles, [&](TileShape tile) { return tile.m * tile.n > most_area; });
  const DenseConfig config = fastest_config(problem, choice, device, tiles, choice.target.shared_bytes);
  const Schedule schedule = problem.schedule(config);
  return {choice, config, schedule,
          instantiate({"dense_gemm_warp", "gemm/warp/dense.h", "DenseGemmWarp", source_of(config)},
                      choice.target, schedule.size(), config.kThreads, config.stages * config.stage_bytes())};
}

void launch_warp_dense(const Call& call, const DensePlan& plan, const DenseParams<GlobalMatrix>& params) {
  launch(plan.kernel, call.stream, params);
}

}  // namespace

const MatmulFamily kWarpMatmul{.family = &kWarp,
                               .quantized = {nullptr, plan_warp_quantized, launch_warp_quantized},
                               .dense = {nullptr, plan_warp_dense, launch_warp_dense}};

}  // namespace fmha
