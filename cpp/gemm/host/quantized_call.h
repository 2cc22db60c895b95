// The quantized product's call, as jax_fmha/_quantized/matmul/cuda.py makes it.
#pragma once

#include <cstdint>

#include "host/call.h"

namespace fmha {

struct ProductOptions {
  int64_t bits, block_size, skew;
  bool transposed;
  std::string_view forced;

  template <class Read>
  void read(Read read) {
    read("bits", bits), read("block_size", block_size), read("skew", skew);
    read("transposed", transposed), read("forced", forced);
  }
};

void quantized_product(const Call& call, const ProductOptions& options);

}  // namespace fmha
