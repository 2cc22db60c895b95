// Launches a plan's kernels on the arrays of one attention call.
#pragma once

#include "attention/host/plan/backward.h"
#include "attention/host/plan/forward.h"
#include "base/pages.h"
#include "runtime/driver.h"

namespace fmha {

struct SharedArray {
  void* data;
  BatchMap batches;
};

// The optional operands, laid out as in Extras; those that the problem lacks are not read.
struct ExtraArrays {
  const Bounds* bounds;
  const int *query_segments, *key_segments;
  SharedArray mask, bias;
  const float *slopes, *sinks;
  const u32* seeds;
  const Origin* origins;
  Tables tables;
  const float* scales;
};

// What a call fixes that does not affect the choice of kernels.
struct AttentionValues {
  float scale, softcap, kept_scale;
  i64 dropout_threshold;
};

struct ForwardArrays {
  SharedArray query, key, value;
  PageTable pages;
  ExtraArrays extras;
  SharedArray output;
  void* unscaled_output;  // Before dropout's scale. Null if it is not wanted.
  float *lse, *lse_lo;
  void* scratch;
};

struct BackwardArrays {
  SharedArray query, key, value;
  ExtraArrays extras;
  SharedArray output;  // Before dropout's scale.
  const float* lse;
  float* lse_lo;
  SharedArray output_gradient;
  const float* lse_gradient;  // Null for zeros.
  const void* key_centers;
  const bool* key_flags;
  void* scratch;
};

struct GradientArrays {
  void* query;  // Or that of the shift, for a plan that gives it.
  void *key = nullptr, *value = nullptr;
  SharedArray bias = {};
  PairShape bias_shape = {};
};

void launch_forward(const AttentionProblem& problem, const ForwardPlan& plan, const ForwardArrays& arrays,
                    const AttentionValues& values, runtime::Stream stream);
void launch_backward(const AttentionProblem& problem, const BackwardPlan& plan, const BackwardArrays& arrays,
                     const GradientArrays& gradients, const AttentionValues& values, runtime::Stream stream);

}  // namespace fmha
