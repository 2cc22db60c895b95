// An attention call, as far as it affects the choice of kernels.
#pragma once

#include "core/band.h"
#include "core/device.h"

namespace fmha {

// No size is zero: an empty problem needs no kernel.
struct AttentionProblem {
  DType dtype;
  i64 batches, queries, keys, query_heads, key_heads, head_dim, value_dim;
  bool causal, reproducible;

  int group() const { return int(query_heads / key_heads); }
  Band band() const { return causal ? Band::causal(queries, keys) : Band::dense(queries, keys); }
};

// Both throw std::invalid_argument, with a message for the user.
void check_supported(const AttentionProblem& problem);
void check_supported(const Device& device);

}  // namespace fmha
