// The thread block of every sm90 kernel: one producer warpgroup loads, and consumer warpgroups compute.
#pragma once

#include "base/base.h"

namespace fmha::sm90 {

// Shared memory for the mbarriers and the tile scheduler.
constexpr int kControlBytes = 512;

FMHA_CONSTEXPR int threads(int consumers) { return (consumers + 1) * kWarpgroupSize; }

// An SM's 65,536 registers are shared evenly at launch. Each producer then gives most of its own to the
// consumers (setmaxnreg).
FMHA_CONSTEXPR int producer_registers(int consumers) { return consumers == 2 ? 24 : 32; }
FMHA_CONSTEXPR int consumer_registers(int consumers, int of_producer, int blocks_per_sm = 1) {
  const int at_launch = 65536 / blocks_per_sm / threads(consumers) / 8 * 8;
  return (at_launch * (consumers + 1) - of_producer) / consumers / 8 * 8;
}

}  // namespace fmha::sm90
