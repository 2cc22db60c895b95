// Problem and device in, backward kernels out.
#pragma once

#include "attention/host/plan/schedule.h"

namespace fmha {

// Offsets in the scratch memory, which starts with its header and the dQ semaphores.
struct BackwardLayout {
  Size lse_delta, addends, dq_accum, scores, block_mask, bytes;
  Size chunk_keys;  // How many keys' scores are stored at a time, if any.
};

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

// XLA fixes a call's buffers before the device is known, so these two suit any device's plan.
int choose_dkv_splits(const AttentionProblem& problem);
BackwardLayout backward_layout(const AttentionProblem& problem, const Lengths& lengths, bool full = true);
// A call can do without the addends, the stored scores and, unless it is reproducible, the semaphores.
bool has_full_scratch(const AttentionProblem& problem);

BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device);
BackwardPlan plan_shift_gradient(const AttentionProblem& problem,
                                 const Device& device);  // The shift pass alone.

}  // namespace fmha
