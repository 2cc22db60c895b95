// An attention call, as far as it affects the choice of kernels.
#pragma once

#include <string>

#include "core/band.h"
#include "plan/dispatch.h"

namespace fmha {

constexpr int kMaxHeadDim = 1 << 16;

// No size is zero: an empty problem needs no kernel.
struct AttentionProblem {
  DType dtype;
  i64 batches, queries, keys, query_heads, key_heads, head_dim, value_dim;
  bool causal, reproducible;
  bool full_precision;  // As in Needs.
  std::string forced;

  auto operator<=>(const AttentionProblem&) const = default;

  int group() const { return int(query_heads / key_heads); }
  Band band() const { return causal ? Band::causal(queries, keys) : Band::dense(queries, keys); }
  i64 key_and_value_bytes() const { return (head_dim + value_dim) * bytes_of(dtype); }
};

// Both throw std::invalid_argument, with a message for the user. The first refuses what no device would take.
void check_supported(const AttentionProblem& problem);
Choice dispatch(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
