// Problem and device in, forward kernel out.
#pragma once

#include "plan/problem.h"
#include "plan/schedule.h"

namespace fmha {

constexpr i64 kForwardScratchBytes = sizeof(u32);  // The ticket counter.

struct ForwardPlan {
  Family family;
  ScheduledKernel scheduled;

  std::vector<KernelPlan> kernels() const { return {scheduled.kernel}; }
};

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
