// Problem and device in, backward kernels out.
#pragma once

#include <optional>
#include <vector>

#include "core/backward.h"
#include "plan/kernel.h"
#include "plan/problem.h"
#include "plan/schedule.h"

namespace fmha {

// The buffers that a backward call needs. XLA fixes them before the device is known, so they depend on the
// problem alone.
struct BackwardBuffers {
  // Above 1, the key and value gradients are float32 with this many parts for each head, for the caller to
  // add.
  int parts;
  int padded_queries;
  i64 statistics_offset, query_sums_offset, scratch_bytes;
};

struct BackwardPass {
  BackwardConfig config;
  SchedulePlan order;
  KernelPlan kernel;
};

struct BackwardPlan {
  BackwardBuffers buffers;
  KernelPlan prepare;
  std::vector<BackwardPass> passes;
  std::optional<KernelPlan> finish;

  std::vector<KernelPlan> kernels() const;
};

BackwardBuffers backward_buffers(const AttentionProblem& problem);
BackwardPlan plan_backward(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
