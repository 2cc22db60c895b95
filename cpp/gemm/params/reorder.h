// The config and parameters of the kernel that applies a weight's input order to the columns of a matrix.
#pragma once

#include "base/tensor.h"

namespace fmha {

struct ReorderConfig {
  static constexpr int kThreads = 512, kVectorColumns = 8, kStepColumns = kThreads * kVectorColumns;
  static constexpr int kMostColumns = 24576;  // A row must fit every GPU's shared memory.

  bool scatters;   // From the stored order to the inputs' own. Otherwise it gathers, the other way.
  int vectors;     // Of a row, for each thread.
  int parts;       // Blocks that each gather a part of a row.
  int batch_runs;  // As in Sharing.
  FMHA_FIELDS(ReorderConfig, scatters, vectors, parts, batch_runs);
};

struct ReorderJob {
  GlobalMatrix from, order;
  u16* to;  // It has all the batches.
};

}  // namespace fmha
