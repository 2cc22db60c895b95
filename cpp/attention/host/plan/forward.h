// Problem and device in, forward kernels out.
#pragma once

#include "attention/host/plan/problem.h"
#include "attention/host/plan/schedule.h"
#include "attention/host/plan/split_kv.h"

namespace fmha {

// The scratch memory has the ticket counter, what the survey writes, and then the results of split keys. A
// call needs all but those.
constexpr i64 kForwardBlockMaskOffset = 16;
i64 forward_scratch_bytes(const AttentionProblem& problem);

struct ForwardPlan {
  Family family;
  ScheduledKernel scheduled;
  std::optional<SplitKvPlan> split;
  i64 split_offset;  // In the scratch memory.

  std::vector<KernelPlan> kernels() const;
};

ForwardPlan plan_forward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
