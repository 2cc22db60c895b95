// The sm90 family's row: which matmuls it takes, their tile sizes, and their launches.
#include <cmath>
#include <limits>

#include "gemm/host/plan/family.h"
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

// A cluster cannot span two GPCs, so large clusters leave some SMs unused.
int usable_sms(const Device& device, int cluster) {
  return greatest(cluster <= 2 ? device.multiprocessors : device.multiprocessors * 9 / 10 / cluster * cluster,
                  1);
}

// For 16 values of K. Shared memory moves 128 bytes a clock, and is usually what limits an SM.
double step_clocks(const QuantizedTiling& tiling) {
  const double code_lines = tiling.format.bits * 2, lookups = tiling.uses_lookup_table() ? code_lines * 4 : 0;
  const double shared = code_lines * (tiling.transposed ? 5 : 2) + lookups + 0.75 * tiling.m;
  const double tensor_cores = 1.1 * tiling.m, loads = 5 * code_lines;
  return std::max({shared, tensor_cores, loads});
}

// The cost model that chooses the quantized tiling. Its constants were measured on an H100.
double estimated_clocks(const Sm90QuantizedConfig& config, const QuantizedProblem& problem,
                        const Device& device) {
  constexpr double kStageClocks = 100, kStartClocks = 4000, kBytesPerClock = 1600;
  const QuantizedTiling& tiling = config.tiling;
  const double blocks = problem.tiles(tiling.m, tiling.n) * config.k_splits;
  const double waves = std::ceil(blocks / usable_sms(device, config.k_splits));
  const int k_tiles = ceil_div(problem.k, tiling.k * config.k_splits);
  const double compute = waves * k_tiles * (kStageClocks + tiling.k / 16 * step_clocks(tiling));
  const double memory = double(problem.batches) * problem.k * problem.n * problem.bits / 8 / kBytesPerClock;
  const double epilogue = config.k_splits > 1 ? 200 * config.k_splits + 35 * tiling.m : 15 * tiling.m;
  // Compute and memory overlap, but not perfectly.
  const double mainloop = std::pow(std::pow(compute, 4) + std::pow(memory, 4), 0.25);
  return mainloop + std::ceil(waves / config.blocks_per_sm) * kStartClocks + waves * epilogue;
}

// About this much must be in flight to keep memory busy. With far more, some blocks run ahead of the others,
// and the last ones finish alone.
int useful_stages(const QuantizedTiling& tiling, i64 running_blocks) {
  constexpr double kBytesInFlight = 8e6;
  const long wanted = std::lround(kBytesInFlight / running_blocks / tiling.code_box().bytes());
  return std::clamp<long>(wanted, tiling.m > 64 ? 4 : 3, 8);
}

Sm90QuantizedConfig choose_sm90_quantized(const QuantizedProblem& problem, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  Sm90QuantizedConfig best{};
  double least_clocks = std::numeric_limits<double>::infinity();
  const auto consider = [&](Sm90QuantizedConfig config) {
    QuantizedTiling& tiling = config.tiling;
    const i64 blocks = problem.tiles(tiling.m, tiling.n) * config.k_splits;
    const int usable = usable_sms(device, config.k_splits);
    const int room = (device.shared_bytes_per_block + kReservedBytes) / config.blocks_per_sm -
                     kReservedBytes - sm90::kControlBytes;
    add_stages(tiling, useful_stages(tiling, std::min<i64>(blocks, usable * config.blocks_per_sm)), room);
    if (tiling.stages < 3 || (config.blocks_per_sm > 1 && (blocks <= usable || tiling.m > 64))) return;
    const double clocks = estimated_clocks(config, problem, device);
    if (clocks < least_clocks) least_clocks = clocks, best = config;
  };
  for (const int m : {16, 32, 48, 64, 96, 128, 192, 256}) {
    // Registers and shared memory allow no more than twice the least K.
    const int least_k = m > 128 ? 64 : 128, most_k = m <= 32 && problem.bits == 4 ? 256 : least_k;
    for (int k = least_k; k <= most_k; k *= 2) {
      for (int k_splits = 1; k_splits <= device.largest_cluster; ++k_splits) {
        for (const int blocks_per_sm : {1, 2})
          consider({base_tiling(problem, m, k), k_splits, blocks_per_sm});
      }
    }
    if (m >= problem.m || (problem.transposed && m == 128)) break;
  }
  return best;
}

QuantizedPlan plan_sm90_quantized(const QuantizedProblem& problem, const Choice& choice,
                                  const Device& device) {
  const Sm90QuantizedConfig config = choose_sm90_quantized(problem, device);
  const i64 blocks = problem.tiles(config.tiling.m, config.tiling.n) * config.k_splits;
  return {choice, config.tiling, config.k_splits,
          instantiate(
              {"quantized_matmul_sm90", "gemm/sm90/quantized.h", "QuantizedMatmulSm90", source_of(config)},
              choice.target, blocks, sm90::threads(config.kConsumers), config.shared_bytes(),
              {config.k_splits, config.blocks_per_sm})};
}

void launch_sm90_quantized(const Call& call, const QuantizedPlan& plan, const QuantizedJob& job) {
  const QuantizedTiling& tiling = plan.tiling;
  const auto& [x, codes, scales, offsets] = job.operands;
  // TMA loads no more rows than x has. The rest of the stage is stale, but its results are not stored.
  Box x_box = tiling.x_box();
  x_box.rows = least(x_box.rows, job.m);
  launch(plan.matmul, call.stream,
         Sm90QuantizedParams{{mapped(x, x_box), mapped(codes, tiling.code_box()),
                              mapped(scales, tiling.scale_box()), mapped(offsets, tiling.scale_box())},
                             job});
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
