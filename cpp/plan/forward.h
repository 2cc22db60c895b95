// Problem and device in, forward kernel out.
#pragma once

#include "plan/problem.h"
#include "plan/schedule.h"

namespace fmha {

// The scratch memory has the ticket counter, and then what the survey writes.
constexpr i64 kForwardSurveyOffset = 16;
i64 forward_scratch_bytes(const AttentionProblem& problem);

struct ForwardPlan {
  Family family;
  ScheduledKernel scheduled;

  std::vector<KernelPlan> kernels() const { return scheduled.kernels(); }
};

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
