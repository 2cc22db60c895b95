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
double step_clocks(const GemmTiling& tiling) {
  const double code_lines = tiling.format.bits * 2, lookups = tiling.looks_up() ? code_lines * 4 : 0;
  const double shared = code_lines * (tiling.transposed ? 5 : 2) + lookups + 0.75 * tiling.tokens;
  const double tensor_cores = 1.1 * tiling.tokens, loads = 5 * code_lines;
  return std::max({shared, tensor_cores, loads});
}

double estimated_clocks(const Sm90GemmConfig& config, const ProductProblem& problem, const Device& device) {
  constexpr double kSlotClocks = 100, kStartClocks = 4000, kBytesAClock = 1600;
  const GemmTiling& tiling = config.tiling;
  const double blocks = problem.tiles(tiling.tokens, tiling.results) * config.parts;
  const double turns = std::ceil(blocks / usable_multiprocessors(device, config.parts));
  const int slots = ceil_div(problem.depth, tiling.depth * config.parts);
  const double computing = turns * slots * (kSlotClocks + tiling.depth / 16 * step_clocks(tiling));
  const double reading =
      double(problem.batches) * problem.depth * problem.results * problem.bits / 8 / kBytesAClock;
  const double finishing = config.parts > 1 ? 200 * config.parts + 35 * tiling.tokens : 15 * tiling.tokens;
  // The two overlap, but not perfectly.
  const double both = std::pow(std::pow(computing, 4) + std::pow(reading, 4), 0.25);
  return both + std::ceil(turns / config.resident) * kStartClocks + turns * finishing;
}

// About this much must be on its way to keep memory busy. With far more, some blocks run ahead of the others,
// and the last ones finish alone.
int useful_stages(const GemmTiling& tiling, i64 running_blocks) {
  constexpr double kBytesUnderWay = 8e6;
  const long wanted = std::lround(kBytesUnderWay / running_blocks / tiling.code_box().bytes());
  return std::clamp<long>(wanted, tiling.tokens > 64 ? 4 : 3, 8);
}

}  // namespace

Sm90GemmConfig sm90_product(const ProductProblem& problem, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  Sm90GemmConfig best{};
  double least_clocks = std::numeric_limits<double>::infinity();
  const auto consider = [&](Sm90GemmConfig config) {
    GemmTiling& tiling = config.tiling;
    const i64 blocks = problem.tiles(tiling.tokens, tiling.results) * config.parts;
    const int usable = usable_multiprocessors(device, config.parts);
    const int room = (device.shared_bytes_per_block + kReservedBytes) / config.resident - kReservedBytes -
                     sm90::kControlBytes;
    add_stages(tiling, useful_stages(tiling, std::min<i64>(blocks, usable * config.resident)), room);
    if (tiling.stages < 3 || (config.resident > 1 && (blocks <= usable || tiling.tokens > 64))) return;
    const double clocks = estimated_clocks(config, problem, device);
    if (clocks < least_clocks) least_clocks = clocks, best = config;
  };
  for (const int tokens : {16, 32, 48, 64, 96, 128, 192, 256}) {
    // Registers and shared memory allow no more than twice the least.
    const int least_depth = tokens > 128 ? 64 : 128,
              most_depth = tokens <= 32 && problem.bits == 4 ? 256 : least_depth;
    for (int depth = least_depth; depth <= most_depth; depth *= 2) {
      for (int parts = 1; parts <= device.largest_cluster; ++parts) {
        for (const int resident : {1, 2}) consider({plain_tiling(problem, tokens, depth), parts, resident});
      }
    }
    if (tokens >= problem.tokens || (problem.transposed && tokens == 128)) break;
  }
  return best;
}

}  // namespace fmha
