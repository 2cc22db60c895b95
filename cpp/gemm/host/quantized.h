// Problem and device in, the quantized product's kernels out.
#pragma once

#include <optional>
#include <vector>

#include "gemm/host/quantized_problem.h"
#include "gemm/params/quantized.h"

namespace fmha {

struct ProductPlan {
  Choice choice;
  GemmTiling tiling;
  int parts;
  KernelPlan product;
  std::optional<KernelPlan> sum_parts;

  std::vector<KernelPlan> kernels() const;
};

// XLA fixes this before the device is known, so it has room for any device's plan.
i64 product_scratch_bytes(ProductProblem problem);

ProductPlan plan_product(const ProductProblem& problem, const Device& device);

}  // namespace fmha
