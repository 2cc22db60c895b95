// Launches a plan's kernels on the arrays of one quantized product.
#pragma once

#include "gemm/host/call.h"
#include "gemm/host/plan/quantized.h"
#include "runtime/driver.h"

namespace fmha {

struct ProductArrays {
  Matrices x, codes, scales, offsets, table, bias;
  DType bias_dtype;
  void *y, *scratch;
};

void launch_product(const QuantizedProblem& problem, const QuantizedPlan& plan, const ProductArrays& arrays,
                    runtime::Stream stream);

}  // namespace fmha
