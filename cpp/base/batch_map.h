// Arrays that examples share: each of a call's batch dims is, in an operand, either real or of size 1.
#pragma once

#include "base/base.h"

namespace fmha {

// What a kernel is compiled for, so that a call which shares nothing pays for no division.
struct Sharing {
  bool operands;  // Whether examples share any of the main operands. A mask or a bias does not count.
  int runs;       // The most that any BatchMap has.
  FMHA_FIELDS(Sharing, operands, runs);
};

// From an index in the call's flattened batch to one in an operand's.
struct BatchMap {
  static constexpr int kMostRuns = 4;

  // Adjacent real dims. Each of their `size` items serves `repeats` examples in a row, in rotation.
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
  FMHA_CONSTEXPR i64 batches() const {
    i64 count = 1;
    for (const Run& run : runs) count *= run.size;
    return count;
  }
};

}  // namespace fmha
