// The table of the matmuls' kernel families. A family is a folder, whose host code defines its row.
#pragma once

#include "gemm/host/plan/dense.h"
#include "gemm/host/plan/quantized.h"

namespace fmha {

struct Call;

template <class Problem, class Plan, class Params>
struct MatmulKernel {
  Verdict (*verdict)(const Problem&);  // Null for the warp family.
  Plan (*plan)(const Problem&, const Choice&, const Device&);
  void (*launch)(const Call&, const Plan&, const Params&);
};

struct MatmulFamily {
  const Family* family;
  MatmulKernel<QuantizedProblem, QuantizedPlan, QuantizedJob> quantized;
  MatmulKernel<DenseProblem, DensePlan, DenseParams<GlobalMatrix>> dense;
};

extern const MatmulFamily kSm90Matmul, kWarpMatmul;
inline constexpr const MatmulFamily* kMatmulFamilies[] = {&kSm90Matmul, &kWarpMatmul};

inline const MatmulFamily& matmul_family(const Choice& choice) {
  return **std::ranges::find(kMatmulFamilies, choice.family, &MatmulFamily::family);
}

// `kernel` is the member for this problem's matmul.
template <class Kernel, class Problem>
std::vector<Verdict> matmul_verdicts(Kernel MatmulFamily::* kernel, const Problem& problem) {
  std::vector<Verdict> verdicts;
  for (const MatmulFamily* family : kMatmulFamilies) {
    if (const auto verdict = (family->*kernel).verdict) verdicts.push_back(verdict(problem));
  }
  return verdicts;
}

}  // namespace fmha
