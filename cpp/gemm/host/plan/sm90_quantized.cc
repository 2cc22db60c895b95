#include "gemm/host/plan/sm90_quantized.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fmha {
namespace {

// A cluster cannot span two GPCs. Most have 16 or 18 SMs, but one may have only 12.
int resident_clusters(const Device& device, int size) {
  const int sms = device.multiprocessors, large_gpcs = greatest(sms - 12, 0) / 16;
  return greatest(size <= 2 ? sms / size : large_gpcs * (16 / size) + least(sms, 12) / size, 1);
}

// For a stage of each slice, with so many of the tile's rows.
double stage_clocks(const Sm90QuantizedConfig& config, int m, const QuantizedProblem& problem) {
  const QuantizedTiling& tiling = config.tiling;
  const double decode = (!tiling.scales_in_float32()  ? 40
                         : tiling.uses_lookup_table() ? 80
                                                      : 55) +
                        30 * tiling.transposed;
  const double more_x = tiling.slices > 1 ? 0.15 * std::min<i64>(m, problem.m) : 0;
  const double latency = std::max(350 - 2.0 * m, 0.0) / config.blocks_per_sm;
  return tiling.k / 16 * (m + decode + more_x) + latency;
}

// Its constants were fitted to measurements on an H100.
double estimated_clocks(const Sm90QuantizedConfig& config, const QuantizedProblem& problem,
                        const Device& device) {
  constexpr double kStartClocks = 4000, kBytesPerClock = 1600;
  const QuantizedTiling& tiling = config.tiling;
  const int k_tiles = ceil_div(problem.k, tiling.k * config.k_splits * tiling.slices);
  const auto mainloop = [&](int m) { return k_tiles * stage_clocks(config, m, problem); };
  const double epilogue =
      config.has_partial_sums() ? 300 + 60 * config.k_splits + 20 * tiling.m : 10 * tiling.m;

  // A group's last tile is half full on average, and always takes a whole tile's time unless it has halves.
  const double weights = problem.batches * std::clamp<i64>(problem.groups, 1, problem.m);
  const double along_m =
      !problem.groups ? ceil_div(problem.m, tiling.m)
      : problem.usual_rows() <= tiling.m
          ? 1
          : std::max(problem.m * problem.batches / weights / tiling.m + (tiling.halves ? 0.3 : 0.5), 1.3);
  const double tiles = weights * along_m * ceil_div(problem.n, tiling.n);
  const double waves = std::ceil(tiles / resident_clusters(device, config.k_splits));
  const double saved =
      halved_tiles(config, problem, device) ? mainloop(tiling.m) - mainloop(tiling.m / 2) : 0;

  const double compute = waves * mainloop(tiling.m) - saved;
  const double memory = weights * problem.k * problem.n * problem.bits / 8 / kBytesPerClock;
  const double starts = config.has_partial_sums() ? std::ceil(waves / config.blocks_per_sm) : 1;
  // Compute and memory overlap, but not perfectly.
  return std::pow(std::pow(compute, 4) + std::pow(memory, 4), 0.25) + starts * kStartClocks +
         waves * epilogue;
}

// About this much must be in flight to keep memory busy. With far more, the first stages come late, some
// blocks run ahead of the others, and the last ones finish alone.
int useful_stages(const QuantizedTiling& tiling, i64 running_blocks) {
  constexpr double kBytesInFlight = 7e6;
  const long wanted =
      std::lround(kBytesInFlight / running_blocks / tiling.slices / tiling.code_box().bytes());
  return std::clamp<long>(wanted, tiling.m > 64 ? 4 : 3, 8);
}

}  // namespace

int halved_tiles(const Sm90QuantizedConfig& config, const QuantizedProblem& problem, const Device& device) {
  const int last_wave = problem.tiles(config.tiling.m, config.tiling.n) % device.multiprocessors;
  return config.tiling.halves && !problem.groups && 2 * last_wave <= device.multiprocessors ? last_wave : 0;
}

Sm90QuantizedConfig choose_sm90_quantized(const QuantizedProblem& problem, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  Sm90QuantizedConfig best{};
  double least_clocks = std::numeric_limits<double>::infinity();
  const auto consider = [&](Sm90QuantizedConfig config) {
    QuantizedTiling& tiling = config.tiling;
    const i64 tiles = problem.tiles(tiling.m, tiling.n),
              resident = resident_clusters(device, config.k_splits);
    const int room = (device.shared_bytes_per_block + kReservedBytes) / config.blocks_per_sm - kReservedBytes;
    add_stages(config,
               useful_stages(tiling, std::min(tiles, resident * config.blocks_per_sm) * config.k_splits),
               room);
    if (tiling.stages < 3 ||
        (config.blocks_per_sm > 1 && (tiles <= resident || tiling.m > 64 || tiling.k > 128)))
      return;
    const double clocks = estimated_clocks(config, problem, device);
    if (clocks < least_clocks) least_clocks = clocks, best = config;
  };
  for (int m = 16; m <= 256 && m - 16 < problem.m; m += 16) {
    for (const int k : {64, 128, 256}) {
      // Registers limit K. The transpose's codes are 64 or 128 bytes wide.
      if (k == 64 ? m <= 64 : k == 128 ? m > 128 : m > 32 || problem.bits == 8 || problem.transposed)
        continue;
      for (const int slices : {1, 2}) {
        QuantizedTiling tiling = base_tiling(problem, m, k);
        tiling.k = k, tiling.n /= slices, tiling.slices = slices;
        for (int k_splits = 1; k_splits <= device.largest_cluster; ++k_splits) {
          for (const int blocks_per_sm : {1, 2}) consider({tiling, k_splits, blocks_per_sm});
        }
        tiling.halves = true;
        if (m > 128 && m % 32 == 0 && slices == 1) consider({tiling, 1, 1});
      }
    }
  }
  return best;
}

}  // namespace fmha
