// Launches a plan's kernels on the arrays of one quantized product. It knows nothing of XLA.
#pragma once

#include "plan/product.h"
#include "runtime/driver.h"

namespace fmha {

// A dense array of one matrix for each batch, or of one for all. An absent operand has no data.
struct Matrices {
  const void* data;
  i64 batches, rows, columns;
};

struct ProductArrays {
  Matrices x, codes, scales, offsets, table, bias;
  DType bias_dtype;
  void *y, *scratch;
};

void launch_product(const ProductProblem& problem, const ProductPlan& plan, const ProductArrays& arrays,
                    runtime::Stream stream);

}  // namespace fmha
