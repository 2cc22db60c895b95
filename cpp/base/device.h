// What planning needs to know of a GPU.
#pragma once

#include "base/base.h"

namespace fmha {

struct Device {
  int compute_capability;  // Major * 10 + minor.
  int multiprocessors;
  int shared_bytes_per_block;
  int l2_bytes;
  // Every whole GPU with clusters allows this many blocks in one; a partition of a GPU may not.
  int largest_cluster = 8;
};

}  // namespace fmha
