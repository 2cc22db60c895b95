// What kernels know of the user's `score_mod` and `mask_mod`.
#pragma once

#include "base/batch_map.h"

namespace fmha {

// Which generated functions a kernel has; the host writes their source.
struct ModFeatures {
  bool score, mask;
  bool slope;          // The score's derivative is not always one.
  int gradient_reads;  // The reads of tables that get a gradient.
  FMHA_FIELDS(ModFeatures, score, mask, slope, gradient_reads);
};

// A head's indices in the user's whole problem, of which a call may be one shard.
struct Origin {
  int batch, head;
  int shift;  // Added to the positions of its keys and of its queries.
};

// The arrays that the functions close over, each flattened.
struct Tables {
  static constexpr int kMost = 8;

  // A gradient is [batch, copy, value]. Blocks add to different copies, so that their atomics contend less.
  struct Table {
    const void* values;
    float* gradient;
    int size, copies;
    BatchMap batches;
  } of[kMost];
  BatchMap gradient_batches;
};

}  // namespace fmha
