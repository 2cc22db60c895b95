// The kernel that finds the keys' centers, for the backward pass.
#pragma once

#include "host/dispatch.h"

namespace fmha {

struct KeyCenterProblem {
  DType dtype;
  i64 heads;  // Of the whole batch.
  i64 head_dim, groups;
  Misaligned misaligned = Misaligned::kNone;

  auto operator<=>(const KeyCenterProblem&) const = default;
};

struct KeyCenterPlan {
  KernelPlan kernel;

  std::vector<KernelPlan> kernels() const { return {kernel}; }
};

int key_groups(i64 keys);  // Two keys are sampled from each.
KeyCenterPlan plan_key_center(const KeyCenterProblem& problem, const Device& device);

}  // namespace fmha
