// The kernel that finds the keys' centers, for the backward pass.
#pragma once

#include "plan/dispatch.h"

namespace fmha {

// Two keys are sampled from each group. More would cost time, and gain nothing beside a row's own spread.
constexpr int kFewestKeysInGroup = 16, kMostKeyGroups = 256;

struct KeyCenterProblem {
  DType dtype;
  i64 heads;  // Of the whole batch.
  i64 head_dim, samples;
  Misaligned misaligned = Misaligned::kNone;

  auto operator<=>(const KeyCenterProblem&) const = default;
};

struct KeyCenterPlan {
  KernelPlan kernel;

  std::vector<KernelPlan> kernels() const { return {kernel}; }
};

int key_samples(i64 keys);
KeyCenterPlan plan_key_center(const KeyCenterProblem& problem, const Device& device);

}  // namespace fmha
