// What both families' tangent kernels share. They visit the tiles and blocks that a forward kernel would.
#pragma once

#include "attention/params/forward.h"

namespace fmha {

// Which operands have a tangent. At least one of them moves the scores.
struct Tangents {
  bool query, key, value, scale, slopes;
  BiasFeatures bias;  // Only their sum matters, so they need not line up with the biases.
  FMHA_FIELDS(Tangents, query, key, value, scale, slopes, bias);

  FMHA_CONSTEXPR int score_gemms() const { return 1 + query + key; }
  FMHA_CONSTEXPR bool adds_to_scores() const { return slopes || bias.count(); }

  // ALiBi and the biases are linear, so a score chain with these features adds their tangents.
  FMHA_CONSTEXPR Features linear_terms(const Features& primal) const {
    return {.bounds = primal.bounds, .alibi = slopes, .bias = bias, .sharing = primal.sharing};
  }
};

// A tangent has the extents of its operand, but examples may share the one and not the other.
struct TangentJob {
  ForwardJob primal;  // Its `lse` gets the LSE's tangent.
  Extras tangents;    // Those of the biases, the slopes and the scale, in their places.
  BatchMap d_query_batches, d_key_batches, d_value_batches;
};

}  // namespace fmha
