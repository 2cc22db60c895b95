// Launches a plan's kernels on the arrays of one attention call. It knows nothing of XLA.
#pragma once

#include "plan/backward.h"
#include "plan/forward.h"
#include "runtime/driver.h"

namespace fmha {

struct ForwardArrays {
  const void *query, *key, *value;
  void* output;
  float* residual;
  void* scratch;
};

struct BackwardArrays {
  const void *query, *key, *value, *output;
  const float* residual;
  const void* output_gradient;
  const float* residual_gradient;  // Null for zeros.
  void *query_gradient, *key_gradient, *value_gradient, *scratch;
};

void launch_forward(const AttentionProblem& problem, const ForwardPlan& plan, const ForwardArrays& arrays,
                    float scale, runtime::Stream stream);
void launch_backward(const AttentionProblem& problem, const BackwardPlan& plan, const BackwardArrays& arrays,
                     float scale, runtime::Stream stream);

}  // namespace fmha
