#include "gemm/host/plan/sm90_quantized.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "gemm/host/plan/eight_bit.h"

namespace fmha {
namespace {

// A cluster cannot span two GPCs. Most have 16 or 18 SMs, but one may have only 12.
int resident_clusters(const Device& device, int size) {
  const int sms = device.multiprocessors, large_gpcs = greatest(sms - 12, 0) / 16;
  return greatest(size <= 2 ? sms / size : large_gpcs * (16 / size) + least(sms, 12) / size, 1);
}

// For a stage of each slice, with so many of the tile's rows.
double stage_clocks(const QuantizedTiling& tiling, int m, int blocks_per_sm) {
  if (tiling.mma_dtype == DType::kInt8)
    return tiling.k / 32 * (0.72 * m + (tiling.rounds_weights() ? 75 : 45)) + 125;
  if (tiling.is_8bit()) return tiling.k / 32 * (0.8 * m + 45) + 125;
  const int in_float32 = tiling.uses_lookup_table() ? 100 : 63;
  const int decode = (tiling.scales_in_float32() ? in_float32 : 40) + 15 * tiling.transposed;
  const double row = tiling.slices > 1 ? 0.81 : 0.72;  // Slices do not share x.
  return tiling.k / 16 * (row * m + decode) + 125.0 / blocks_per_sm;
}

// Random routing fills a group's last tile by half.
double likely_tiles_along_m(const QuantizedTiling& tiling, const QuantizedProblem& problem) {
  if (!problem.groups) return ceil_div(problem.m, tiling.m);
  const double used = std::min(problem.groups, problem.m), whole = problem.m / used / tiling.m;
  return used * (problem.usual_rows() <= tiling.m ? 1 : std::max(whole + (tiling.halves ? 0.3 : 0.5), 1.3));
}

int tiles_along_n(const QuantizedTiling& tiling, const QuantizedProblem& problem) {
  return round_up(ceil_div(problem.n, tiling.n), tiling.blocks_together());
}

// Its constants were fitted to measurements on an H100, but for those of 8 bits, which are rough.
double estimated_clocks(const Sm90QuantizedConfig& config, const QuantizedProblem& problem,
                        const Device& device) {
  constexpr double kStartClocks = 4650, kBytesPerClock = 1730;
  const QuantizedTiling& tiling = config.tiling;
  const int splits = config.k_splits, k_tiles = ceil_div(problem.k, tiling.k * splits * tiling.slices);
  const double tiles =
      problem.batches * likely_tiles_along_m(tiling, problem) * tiles_along_n(tiling, problem);
  const int resident = resident_clusters(device, splits);
  const double waves = std::ceil(tiles / resident), last_tiles = tiles - (waves - 1) * resident;
  const double weights = problem.batches * std::clamp<i64>(problem.groups, 1, problem.m);
  const double memory_of_tile = weights * problem.k * problem.n * problem.bits / 8 / kBytesPerClock / tiles;

  // Of so many tiles of m rows, which take `turns` on their SMs.
  const auto clocks = [&](double count, int m, double turns, double memory) {
    // Large tiles draw so much power that idle SMs raise the others' clock.
    const double idle = 1 - count * splits / turns / device.multiprocessors;
    const double compute =
        turns * k_tiles * stage_clocks(tiling, m, config.blocks_per_sm) * (1 - idle * m / 770);
    // Compute and memory overlap, but not perfectly.
    return std::pow(std::pow(compute, 4.5) + std::pow(memory, 4.5), 1 / 4.5);
  };
  const int parts = halved_tiles(config, problem, device) ? 2 : 1;
  const double mainloop =
      config.blocks_per_sm > 1
          ? clocks(tiles, tiling.m, waves, tiles * memory_of_tile * (config.has_partial_sums() ? 1.07 : 1))
          : (waves - 1) * clocks(resident, tiling.m, 1, resident * memory_of_tile) +
                clocks(last_tiles * parts, tiling.m / parts, 1, last_tiles * memory_of_tile);
  const double epilogue = tiling.m * (10 + 36.0 * (splits - 1) / splits);
  const double starts = config.has_partial_sums() ? std::ceil(waves / config.blocks_per_sm) : 1;
  const double rounding = kStartClocks + 3.0 * problem.x_batches * problem.m * problem.k / kBytesPerClock;
  return mainloop + starts * kStartClocks + waves * epilogue + (tiling.is_8bit() ? rounding : 0);
}

// Four keep memory busy. With more, the first stages come late, some blocks run ahead of the others, and the
// last ones finish alone. But they load a persistent block's next tile during its epilogue.
int useful_stages(const Sm90QuantizedConfig& config, const QuantizedProblem& problem, const Device& device) {
  const QuantizedTiling& tiling = config.tiling;
  const i64 tiles = problem.tiles(tiling.m, tiling.n), resident = resident_clusters(device, config.k_splits);
  if (!config.has_partial_sums() && tiles > resident && (tiling.ragged || tiling.m > 64)) return 6;
  const bool loads_much = config.blocks_per_sm > 1
                              ? tiling.format.bits == 8
                              : tiling.slices > 1 && tiling.k > 128 && 4 * tiles > 3 * resident;
  return loads_much ? 3 : 4;
}

// Those that fit the registers, with any number of stages.
std::vector<Sm90QuantizedConfig> candidates(const QuantizedProblem& problem, const Device& device, int m) {
  std::vector<int> ks;
  if (m > 64) ks.push_back(64);
  if (m <= 128) ks.push_back(128);
  if (m <= 32 && problem.bits == 4 && !problem.transposed) ks.push_back(256);
  const int most_m_for_two_blocks = problem.format().scale_granularity() >= 16 ? 64 : 32;
  std::vector<Sm90QuantizedConfig> configs;
  for (const int k : ks) {
    QuantizedTiling wide = base_tiling(problem, m, k);
    wide.k = k;
    QuantizedTiling narrow = wide, halved = wide;
    narrow.n /= 2, narrow.slices = 2, halved.halves = true;
    // Real routing is uneven, so a large tile of a ragged matmul always has halves.
    const bool wants_halves = problem.groups || problem.tiles(m, wide.n) > device.multiprocessors;
    if (m <= 128 || !problem.groups) {
      for (int splits = 1; splits <= device.largest_cluster; ++splits) {
        for (const QuantizedTiling& tiling : {wide, narrow}) {
          configs.push_back({tiling, splits, 1});
          if (m <= most_m_for_two_blocks && k == 128 &&
              problem.tiles(m, tiling.n) > resident_clusters(device, splits))
            configs.push_back({tiling, splits, 2});
        }
      }
    }
    if (m > 128 && m % 32 == 0 && wants_halves) configs.push_back({halved, 1, 1});
  }
  return configs;
}

// Problems that gain by 8 bits are large, so these are all persistent.
std::vector<Sm90QuantizedConfig> eight_bit_candidates(const QuantizedProblem& problem, const Device& device,
                                                      int m) {
  if (m % 32 != 0 && m > 128) return {};
  QuantizedTiling tiling = base_tiling(problem, m, RoundedOperands::kMultipleK);
  tiling.mma_dtype = eight_bit_dtype(problem);
  tiling.halves = m > 128;
  tiling.paired = tiling.halves && device.largest_cluster > 1 && problem.n > tiling.n;
  return {{tiling, 1, 1}};
}

}  // namespace

int halved_tiles(const Sm90QuantizedConfig& config, const QuantizedProblem& problem, const Device& device) {
  const int together = config.tiling.blocks_together(), resident = device.multiprocessors / together;
  const int last_wave = problem.tiles(config.tiling.m, config.tiling.n * together) % resident;
  return config.tiling.halves && !problem.groups && 2 * last_wave <= resident ? last_wave : 0;
}

Sm90QuantizedConfig choose_sm90_quantized(const QuantizedProblem& problem, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  Sm90QuantizedConfig best{};
  double least_clocks = std::numeric_limits<double>::infinity();
  for (int m = 16; m <= 256 && m - 16 < problem.m; m += 16) {
    std::vector<Sm90QuantizedConfig> configs;
    if (!problem.eight_bit || !forces_8_bits(problem)) configs = candidates(problem, device, m);
    if (problem.eight_bit)
      std::ranges::copy(eight_bit_candidates(problem, device, m), std::back_inserter(configs));
    for (Sm90QuantizedConfig config : configs) {
      const int room =
          (device.shared_bytes_per_block + kReservedBytes) / config.blocks_per_sm - kReservedBytes;
      add_stages(config, useful_stages(config, problem, device), room);
      // Rounding x must be worth its error.
      const double clocks = estimated_clocks(config, problem, device) * (config.tiling.is_8bit() ? 1.1 : 1);
      if (config.tiling.stages >= 3 && clocks < least_clocks) least_clocks = clocks, best = config;
    }
  }
  require(
      best.k_splits > 0,
      "no tile of the sm90 quantized matmul fits this GPU's shared memory; use implementation=\"cuda:warp\"");
  return best;
}

}  // namespace fmha
