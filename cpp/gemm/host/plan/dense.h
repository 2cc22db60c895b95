// Problem and device in, the dense product's kernel out.
#pragma once

#include <optional>
#include <string>

#include "gemm/params/dense.h"
#include "host/dispatch.h"

namespace fmha {

// No size is zero: an empty problem needs no kernel.
struct DenseProblem {
  DType dtype, result_dtype;
  i64 batches, rows, columns, k;
  bool transpose_a, transpose_b;
  bool full_precision;  // This and the next are as in Needs.
  std::string forced;
  bool scales_rows = false, scales_columns = false;
  std::optional<DType> addend_dtype = {};
  int batch_runs = 1;  // As in Sharing.
  Misaligned misaligned = Misaligned::kNone;

  auto operator<=>(const DenseProblem&) const = default;
};

struct DensePlan {
  Choice choice;
  DenseConfig config;
  Schedule schedule;
  KernelPlan kernel;

  std::vector<KernelPlan> kernels() const { return {kernel}; }
};

// Both throw std::invalid_argument, with a message for the user. The first refuses what no device would take.
void check_supported(const DenseProblem& problem);
DensePlan plan_dense(const DenseProblem& problem, const Device& device);

}  // namespace fmha
