#include "gemm/host/quantized_tiling.h"

#include <bit>

namespace fmha {

QuantizedTiling plain_tiling(const QuantizedProblem& problem, int m, int k) {
  return {.dtype = problem.dtype,
          .format = problem.format(),
          .transposed = problem.transposed,
          .m = m,
          .n = QuantizedTiling::kOutputs,
          .k = problem.transposed ? QuantizedTiling::kOutputs : k,
          .groups = 1,
          .stages = 2,
          .table_copies = kWarpSize,
          .batch_runs = problem.batch_runs};
}

void add_stages(QuantizedTiling& tiling, int most, int shared_bytes) {
  for (tiling.stages = most; tiling.stages > 2 && tiling.shared_bytes() > shared_bytes;) --tiling.stages;
}

// Starts from what suits a large GPU, and gives up one thing after another until it fits.
WarpQuantizedConfig warp_product(const QuantizedProblem& problem, const Choice& choice) {
  const int most_tokens = choice.atom == Atom::kAmpere ? 128 : choice.atom == Atom::kTuring ? 64 : 16;
  const int m = least(std::bit_ceil(u32(round_up(problem.m, 16))), most_tokens);
  WarpQuantizedConfig config{plain_tiling(problem, m, 512 / problem.bits), choice.atom, 2};
  QuantizedTiling& tiling = config.tiling;
  const auto too_large = [&] { return tiling.shared_bytes() > choice.target.shared_bytes; };
  tiling.groups = 2;
  if (too_large()) tiling.groups = 1, config.row_tiles = 1;
  if (too_large()) (problem.transposed ? tiling.n : tiling.k) = 64;
  while (too_large() && tiling.m > 16) tiling.m /= 2;
  while (too_large() && tiling.table_copies > 4) tiling.table_copies /= 2;
  if (choice.target.instruction_set >= 80) add_stages(tiling, 4, choice.target.shared_bytes);
  return config;
}

}  // namespace fmha
