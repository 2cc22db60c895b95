// What the host and the sm90 tangent kernel agree on.
#pragma once

#include "attention/params/tangent.h"
#include "base/fragment.h"
#include "base/sm90_block.h"
#include "base/swizzle.h"

namespace fmha {

struct Sm90TangentConfig {
  static constexpr int kConsumers = 2, kTileQueries = kConsumers * fragment::kWarpgroupRows;

  DType dtype;
  int head_dim, value_dim;
  int block_keys;
  int stages;  // Of K with dK, and of V with dV.
  bool queries_in_registers;
  Features features;
  Tangents tangents;
  FMHA_FIELDS(Sm90TangentConfig, dtype, head_dim, value_dim, block_keys, stages, queries_in_registers,
              features, tangents);

  FMHA_CONSTEXPR int shared_bytes() const {
    return round_up((1 + tangents.query) * swizzle::tile_bytes(kTileQueries, head_dim) +
                        stages * (1 + tangents.key) * swizzle::tile_bytes(block_keys, head_dim) +
                        stages * (1 + tangents.value) * swizzle::tile_bytes(block_keys, value_dim) +
                        swizzle::tile_bytes(kTileQueries, swizzle::kSlabColumns) +
                        features.bias.stages * swizzle::tile_bytes(kTileQueries, block_keys) +
                        sm90::kControlBytes,
                    swizzle::kPeriodBytes);
  }
};

struct Sm90TangentParams {
  TensorMap query[2], key[2], value[2];  // The operand, then its tangent if it has one.
  TensorMap d_output, bias;
  TangentJob job;
};
static_assert(sizeof(Sm90TangentParams) <= 4096, "a kernel's parameters must fit with any driver");

}  // namespace fmha
