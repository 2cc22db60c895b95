// The quantized matmul's planner: problem and device in, kernels out.
#pragma once

#include <optional>

#include "gemm/params/quantized.h"
#include "gemm/params/reorder.h"
#include "host/dispatch.h"

namespace fmha {

// No size is zero: an empty problem needs no kernel.
struct QuantizedProblem {
  DType dtype;
  i64 batches, m, n, k;
  i64 groups;  // Zero unless it is ragged. `batches` does not count them.
  Codec codec;
  int bits;
  DType scale_dtype;
  i64 block_size;  // Zero for one scale an output.
  i64 skew;
  bool transposed, has_order;
  bool eight_bit;  // Whether x may be rounded to 8 bits.
  i64 x_batches;
  std::string forced;  // The family or the atom that `implementation` names.
  int batch_runs;      // The most runs in any operand's BatchMap.
  i64 scratch_bytes;   // What the call has. With less than `quantized_scratch_bytes`, a plan may be slower.
  Misaligned misaligned;

  auto operator<=>(const QuantizedProblem&) const = default;

  WeightFormat format() const;
  i64 inputs() const { return transposed ? n : k; }  // Of the weight.
  // What a tile should have room for: all rows, or somewhat more than the mean group's.
  int usual_rows() const;
  // These allow for any sizes of the groups.
  int tiles_along_m(int tile_m) const;
  i64 tiles(int tile_m, int tile_n) const { return batches * tiles_along_m(tile_m) * ceil_div(n, tile_n); }
  Schedule schedule(const QuantizedTiling& tiling) const;
};

struct QuantizedPlan {
  Choice choice;
  QuantizedTiling tiling;
  Schedule schedule;
  int k_splits, halved;
  KernelPlan matmul;
  std::optional<KernelPlan> split_k_reduce = {};  // Where split-K goes through global memory.
  std::optional<KernelPlan> reorder = {};         // For an input order.
  std::optional<KernelPlan> rounding = {};        // For 8-bit MMAs.

  std::vector<KernelPlan> kernels() const;
};

// These throw std::invalid_argument, with a message for the user. The first refuses what no device takes.
void check_supported(const QuantizedProblem& problem);
i64 quantized_scratch_bytes(QuantizedProblem problem);
QuantizedPlan plan_quantized(const QuantizedProblem& problem, const Device& device);

// For the families. A tiling to start from: one slice, two stages, and a lookup table for each lane.
QuantizedTiling base_tiling(const QuantizedProblem& problem, int tile_m, int tile_k);
// Gives the tiling as many stages as fit, from two up to `most`.
template <class Config>
void add_stages(Config& config, int most, int shared_bytes) {
  int& stages = config.tiling.stages;
  for (stages = most; stages > 2 && config.shared_bytes() > shared_bytes;) --stages;
}
// The limit on split-K through global memory, whose partial sums must stay small beside the codes.
int most_global_k_splits(const QuantizedProblem& problem);

}  // namespace fmha
