// The call that finds the keys' centers, as jax_fmha/_attention/cuda/key_center.py makes it.
#pragma once

#include <cstdint>

#include "host/call.h"

namespace fmha {

struct KeyCenterOptions {
  int64_t reach;  // No query sees more keys than the first so many.

  template <class Read>
  void read(Read read) {
    read("reach", reach);
  }
};

// The operands are `key` and `seen`, and the results `centers` and `flags`, as in KeyCenterParams.
void attention_key_center(const Call& call, const KeyCenterOptions& options);

}  // namespace fmha
