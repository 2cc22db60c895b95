// What the sm90 kernels' thread blocks have in common: one warpgroup copies, and the "consumers" compute.
#pragma once

#include "base/base.h"

namespace fmha::sm90 {

// Shared memory for barriers and the work queue.
constexpr int kControlBytes = 512;

FMHA_CONSTEXPR int threads(int consumers) { return (consumers + 1) * kWarpgroupSize; }

// The `blocks_per_sm` blocks of a multiprocessor are launched with even shares of its 65,536 registers, and
// each producer then gives up most of its.
FMHA_CONSTEXPR int producer_registers(int consumers) { return consumers == 2 ? 24 : 32; }
FMHA_CONSTEXPR int consumer_registers(int consumers, int blocks_per_sm = 1) {
  const int at_launch = 65536 / blocks_per_sm / threads(consumers) / 8 * 8;
  return (at_launch * (consumers + 1) - producer_registers(consumers)) / consumers / 8 * 8;
}

}  // namespace fmha::sm90
