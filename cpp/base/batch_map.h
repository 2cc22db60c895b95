// Broadcasting over batch dims: in an operand, each of the call's batch dims has its full size or size 1.
#pragma once

#include "base/base.h"

namespace fmha {

// How much broadcasting a kernel is compiled for, so that a call without any pays for no division.
struct Sharing {
  bool operands;  // Whether a main operand is broadcast. A mask or a bias does not count.
  int runs;       // The most runs in any BatchMap.
  FMHA_FIELDS(Sharing, operands, runs);
};

// Maps an index in the call's flattened batch to one in an operand's.
struct BatchMap {
  static constexpr int kMostRuns = 4;

  // Adjacent dims that are not broadcast. Each of their `size` items serves `repeats` consecutive examples.
  struct Run {
    u32 repeats = 1, size = 1;
  } runs[kMostRuns];  // The innermost first.

  template <int kRuns>
  FMHA_CONSTEXPR int at(int batch) const {
    u32 index = 0;
    for (int i = kRuns - 1; i >= 0; --i)
      index = index * runs[i].size + u32(batch) / runs[i].repeats % runs[i].size;
    return int(index);
  }

  template <Sharing kSharing>
  FMHA_CONSTEXPR int of_operand(int batch) const {
    return kSharing.operands ? at<kSharing.runs>(batch) : batch;
  }

  FMHA_CONSTEXPR int run_count() const {
    int count = 0;
    for (const Run& run : runs) count += run.size > 1;
    return count;
  }
  // Whether each aligned group of so many examples has one index.
  FMHA_CONSTEXPR bool is_constant_over(int examples) const {
    for (const Run& run : runs) {
      if (run.size > 1 && run.repeats % examples != 0) return false;
    }
    return true;
  }
  FMHA_CONSTEXPR i64 batches() const {
    i64 count = 1;
    for (const Run& run : runs) count *= run.size;
    return count;
  }
};

}  // namespace fmha
