// Problem and device in, forward kernel out.
#pragma once

#include "core/forward.h"
#include "plan/kernel.h"
#include "plan/problem.h"
#include "plan/schedule.h"

namespace fmha {

constexpr i64 kForwardScratchBytes = sizeof(u32);  // The ticket counter.

struct ForwardPlan {
  ForwardConfig config;
  SchedulePlan order;
  KernelPlan kernel;
};

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
