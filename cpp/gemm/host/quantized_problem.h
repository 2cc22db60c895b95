// A quantized product, as far as it affects the choice of kernels. gemm/params/quantized.h explains the
// names.
#pragma once

#include <string>

#include "gemm/params/weight_format.h"
#include "host/dispatch.h"

namespace fmha {

// No size is zero: an empty problem needs no kernel.
struct QuantizedProblem {
  DType dtype;
  i64 batches, m, k, n;
  int bits;
  bool has_table, has_offsets;
  DType scale_dtype;
  i64 block_size;  // Zero for one scale an output.
  i64 skew;
  bool transposed;
  std::string forced;  // As in Needs.
  int batch_runs = 0;  // As in Sharing.
  i64 scratch_bytes =
      1ll << 62;  // What the caller has. With less than product_scratch_bytes, a plan may be slower.
  Misaligned misaligned = Misaligned::kNone;

  auto operator<=>(const QuantizedProblem&) const = default;

  WeightFormat format() const;
  i64 tiles(int tile_m, int tile_n) const;
};

// Both throw std::invalid_argument, with a message for the user. The first refuses what no device would take.
void check_supported(const QuantizedProblem& problem);
Choice dispatch(const QuantizedProblem& problem, const Device& device);

}  // namespace fmha
