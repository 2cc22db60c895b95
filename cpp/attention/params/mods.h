// What kernels know of the user's `score_mod` and `mask_mod`.
#pragma once

#include "base/batch_map.h"

namespace fmha {

// Which generated functions a kernel has; attention/host/plan/mod_code.h writes them.
struct ModFeatures {
  bool score, mask;
  bool slope;          // The score's derivative is not always one.
  int gradient_reads;  // The reads of tables that get a gradient.
  FMHA_FIELDS(ModFeatures, score, mask, slope, gradient_reads);
};

// What a head's first cell is called in the user's whole problem, of which a call may be a shard.
struct Origin {
  int batch, head;
  int shift;  // Of its keys, and so of its queries' positions too.
};

// The arrays that the functions close over, each flattened.
struct Tables {
  static constexpr int kMost = 8;

  // A gradient is [batch, copy, value]. Blocks add to different copies, or a few addresses would queue them
  // all.
  struct Table {
    const void* values;
    float* gradient;
    int size, copies;
    BatchMap batches;
  } of[kMost];
  BatchMap gradient_batches;
};

}  // namespace fmha
