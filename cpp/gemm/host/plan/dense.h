// The dense GEMM's planner: problem and device in, kernel out.
#pragma once

#include <optional>

#include "gemm/params/dense.h"
#include "host/dispatch.h"

namespace fmha {

struct TileShape {
  int m, n;
};

// No size is zero: an empty problem needs no kernel.
struct DenseProblem {
  DType a_dtype, b_dtype, result_dtype;
  i64 batches, m, n, k;
  bool transpose_a, transpose_b;
  bool full_precision;  // No TF32, and no FP8 MMA.
  std::string forced;   // The family or the atom that `implementation` names.
  bool scales_rows, scales_columns;
  std::optional<DType> addend_dtype;
  bool one_column_scale, one_addend_row, one_addend_column;
  int batch_runs;  // The most runs in any operand's BatchMap.
  Misaligned misaligned;

  auto operator<=>(const DenseProblem&) const = default;

  bool is_float8() const { return a_dtype >= DType::kFloat8E4M3; }
  DenseConfig config(Atom atom, TileShape tile) const;
  Schedule schedule(const DenseConfig& config) const;
};

struct DensePlan {
  Choice choice;
  DenseConfig config;
  Schedule schedule;
  KernelPlan kernel;

  std::vector<KernelPlan> kernels() const { return {kernel}; }
};

// These throw std::invalid_argument, with a message for the user. The first refuses what no device takes.
void check_supported(const DenseProblem& problem);
DensePlan plan_dense(const DenseProblem& problem, const Device& device);

// For the families. `tiles` has the largest first, and the stages may take `room` bytes of shared memory.
DenseConfig fastest_config(const DenseProblem& problem, const Choice& choice, const Device& device,
                           const std::vector<TileShape>& tiles, int room, int most_stages = 4);

}  // namespace fmha
