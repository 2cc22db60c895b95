// Problem and device in, backward kernels out.
#pragma once

#include <optional>
#include <vector>

#include "attention/host/plan/problem.h"
#include "attention/host/plan/schedule.h"

namespace fmha {

// The buffers that a backward call needs. XLA fixes them before the device is known, so they depend on the
// problem alone, and have room for any device's plan.
struct BackwardBuffers {
  int splits;  // Above 1, the key and value gradients are float32, with this many parts a head for the caller
               // to add.
  i64 statistics_offset, dq_accum_offset, block_mask_offset, scratch_bytes;
};

struct BackwardPass {
  Pass pass;
  ScheduledKernel scheduled;
};

struct BackwardPlan {
  Family family;
  BackwardBuffers buffers;
  int padded_queries;
  KernelPlan prepare;
  std::vector<BackwardPass> passes;
  std::optional<KernelPlan> finish;

  std::vector<KernelPlan> kernels() const;
};

BackwardBuffers backward_buffers(const AttentionProblem& problem);
BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device);
BackwardPlan plan_shift_gradient(const AttentionProblem& problem, const Device& device);  // As in Pass.

}  // namespace fmha
