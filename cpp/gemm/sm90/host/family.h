// The entries of the sm90 family's row.
#pragma once

#include "gemm/host/plan/family.h"

namespace fmha {

MappedMatrix mapped(const GlobalMatrix& x, Box box);

Verdict sm90_quantized_verdict(const QuantizedProblem& problem);
QuantizedPlan plan_sm90_quantized(const QuantizedProblem& problem, const Choice& choice,
                                  const Device& device);
void launch_sm90_quantized(const Call& call, const QuantizedPlan& plan, const QuantizedJob& job);

Verdict sm90_dense_verdict(const DenseProblem& problem);
DensePlan plan_sm90_dense(const DenseProblem& problem, const Choice& choice, const Device& device);
void launch_sm90_dense(const Call& call, const DensePlan& plan, const DenseParams<GlobalMatrix>& params);

}  // namespace fmha
