// Chooses the Hopper kernel's tiling by an estimate of its time, in clocks. The figures are from an H100.
#include <algorithm>
#include <cmath>
#include <limits>

#include "gemm/host/quantized_tiling.h"

namespace fmha {
namespace {

// A cluster cannot span two of the GPU's groups of multiprocessors, and some of these are left over.
int usable_multiprocessors(const Device& device, int cluster) {
  return greatest(cluster <= 2 ? device.multiprocessors : device.multiprocessors * 9 / 10 / cluster * cluster,
                  1);
}

// For 16 of the depth. Shared memory moves 128 bytes a clock, and is usually what limits a multiprocessor.
double step_clocks(const QuantizedTiling& tiling) {
  const double code_lines = tiling.format.bits * 2, lookups = tiling.uses_lookup_table() ? code_lines * 4 : 0;
  const double shared = code_lines * (tiling.transposed ? 5 : 2) + lookups + 0.75 * tiling.m;
  const double tensor_cores = 1.1 * tiling.m, loads = 5 * code_lines;
  return std::max({shared, tensor_cores, loads});
}

double estimated_clocks(const Sm90QuantizedConfig& config, const QuantizedProblem& problem,
                        const Device& device) {
  constexpr double kSlotClocks = 100, kStartClocks = 4000, kBytesAClock = 1600;
  const QuantizedTiling& tiling = config.tiling;
  const double blocks = problem.tiles(tiling.m, tiling.n) * config.k_splits;
  const double turns = std::ceil(blocks / usable_multiprocessors(device, config.k_splits));
  const int stages = ceil_div(problem.k, tiling.k * config.k_splits);
  const double computing = turns * stages * (kSlotClocks + tiling.k / 16 * step_clocks(tiling));
  const double reading = double(problem.batches) * problem.k * problem.n * problem.bits / 8 / kBytesAClock;
  const double finishing = config.k_splits > 1 ? 200 * config.k_splits + 35 * tiling.m : 15 * tiling.m;
  // The two overlap, but not perfectly.
  const double both = std::pow(std::pow(computing, 4) + std::pow(reading, 4), 0.25);
  return both + std::ceil(turns / config.blocks_per_sm) * kStartClocks + turns * finishing;
}

// About this much must be on its way to keep memory busy. With far more, some blocks run ahead of the others,
// and the last ones finish alone.
int useful_stages(const QuantizedTiling& tiling, i64 running_blocks) {
  constexpr double kBytesUnderWay = 8e6;
  const long wanted = std::lround(kBytesUnderWay / running_blocks / tiling.code_box().bytes());
  return std::clamp<long>(wanted, tiling.m > 64 ? 4 : 3, 8);
}

}  // namespace

Sm90QuantizedConfig sm90_product(const QuantizedProblem& problem, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  Sm90QuantizedConfig best{};
  double least_clocks = std::numeric_limits<double>::infinity();
  const auto consider = [&](Sm90QuantizedConfig config) {
    QuantizedTiling& tiling = config.tiling;
    const i64 blocks = problem.tiles(tiling.m, tiling.n) * config.k_splits;
    const int usable = usable_multiprocessors(device, config.k_splits);
    const int room = (device.shared_bytes_per_block + kReservedBytes) / config.blocks_per_sm -
                     kReservedBytes - sm90::kControlBytes;
    add_stages(tiling, useful_stages(tiling, std::min<i64>(blocks, usable * config.blocks_per_sm)), room);
    if (tiling.stages < 3 || (config.blocks_per_sm > 1 && (blocks <= usable || tiling.m > 64))) return;
    const double clocks = estimated_clocks(config, problem, device);
    if (clocks < least_clocks) least_clocks = clocks, best = config;
  };
  for (const int m : {16, 32, 48, 64, 96, 128, 192, 256}) {
    // Registers and shared memory allow no more than twice the least.
    const int least_depth = m > 128 ? 64 : 128, most_depth = m <= 32 && problem.bits == 4 ? 256 : least_depth;
    for (int k = least_depth; k <= most_depth; k *= 2) {
      for (int k_splits = 1; k_splits <= device.largest_cluster; ++k_splits) {
        for (const int blocks_per_sm : {1, 2})
          consider({plain_tiling(problem, m, k), k_splits, blocks_per_sm});
      }
    }
    if (m >= problem.m || (problem.transposed && m == 128)) break;
  }
  return best;
}

}  // namespace fmha
