// An attention call, as far as it affects the choice of kernels.
#pragma once

#include <string>

#include "core/band.h"

namespace fmha {

constexpr int kMaxHeadDim = 1 << 16;

// No size is zero: an empty problem needs no kernel.
struct AttentionProblem {
  DType dtype;
  i64 batches, queries, keys, query_heads, key_heads, head_dim, value_dim;
  bool causal, reproducible;
  bool full_precision;  // Float32 operands must not be rounded to TF32.
  std::string forced;   // The name of a family or an atom, or empty to leave the choice to `dispatch`.

  int group() const { return int(query_heads / key_heads); }
  Band band() const { return causal ? Band::causal(queries, keys) : Band::dense(queries, keys); }
  i64 key_and_value_bytes() const { return (head_dim + value_dim) * bytes_of(dtype); }
};

// Both throw std::invalid_argument, with a message for the user.
void require(bool condition, const std::string& message);
void check_limits(const AttentionProblem& problem);

}  // namespace fmha
