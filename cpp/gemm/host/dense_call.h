// The dense product's call, as jax_fmha/_gemm/cuda.py makes it.
#pragma once

#include "host/call.h"

namespace fmha {

struct DenseOptions {
  bool transpose_a, transpose_b, full_precision;
  std::string_view forced;

  template <class Read>
  void read(Read read) {
    read("transpose_a", transpose_a), read("transpose_b", transpose_b);
    read("full_precision", full_precision), read("forced", forced);
  }
};

void dense_product(const Call& call, const DenseOptions& options);

}  // namespace fmha
