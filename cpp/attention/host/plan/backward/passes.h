// Problem and device in, backward kernels out.
#pragma once

#include "attention/host/plan/backward/scratch.h"
#include "attention/host/plan/schedule.h"

namespace fmha {

struct BackwardPass {
  Pass pass;
  ScheduledKernel scheduled;
};

struct BackwardPlan {
  Choice choice;
  BackwardLayout layout;
  int padded_queries = 0;
  bool has_addends = false;
  std::optional<KernelPlan> prepare = {};  // The short pass has none.
  std::vector<BackwardPass> passes = {};
  std::optional<KernelPlan> finish = {};

  bool is_short() const { return !prepare; }
  std::vector<KernelPlan> kernels() const;
};

BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device);
BackwardPlan plan_shift_gradient(const AttentionProblem& problem,
                                 const Device& device);  // The shift pass alone.

}  // namespace fmha
