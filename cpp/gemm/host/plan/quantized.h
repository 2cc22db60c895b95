// Problem and device in, the quantized product's kernels out.
#pragma once

#include <optional>
#include <vector>

#include "gemm/host/quantized_problem.h"
#include "gemm/params/quantized.h"

namespace fmha {

struct QuantizedPlan {
  Choice choice;
  QuantizedTiling tiling;
  int k_splits;
  KernelPlan product;
  std::optional<KernelPlan> split_k_reduce;

  std::vector<KernelPlan> kernels() const;
};

// XLA fixes this before the device is known, so it has room for any device's plan.
i64 product_scratch_bytes(QuantizedProblem problem);

QuantizedPlan plan_product(const QuantizedProblem& problem, const Device& device);

}  // namespace fmha
