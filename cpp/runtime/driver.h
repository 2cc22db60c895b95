// The few CUDA driver calls that the runtime makes. Each uses the thread's current context, and throws
// std::runtime_error if it fails.
#pragma once

#include <string>
#include <vector>

#include "base/device.h"
#include "base/tensor.h"

namespace fmha::runtime {

using Stream = struct OpaqueStream*;
using Function = struct OpaqueFunction*;

// Unique for the life of the process, unlike a context's address.
u64 current_context_id();

// A Device's `largest_cluster` is left at its default, since the driver's query needs a loaded kernel.
Device current_device();
int current_largest_cluster();  // From sm_90 on.

// These four need no current context. `largest_cluster` retains the device's primary context.
int driver_version();                     // The newest CUDA that it supports, as major * 1000 + minor * 10.
std::vector<std::string> device_names();  // By device ordinal.
Device describe_device(int device);
int largest_cluster(int device);

// The module stays loaded as long as its context lives.
Function load_function(const std::string& cubin, const std::string& name, int shared_bytes);

struct Launch {
  int blocks, threads, shared_bytes;
  bool overlaps_previous;  // Programmatic dependent launch, which needs sm_90.
};

// These two only enqueue work, so a CUDA graph can capture them. `params` is the kernel's one argument.
void launch(Function function, Launch shape, Stream stream, const void* params);
void clear_bytes(void* first, size_t count, Stream stream);

// A [batches, rows, heads, columns] array.
struct ArrayShape {
  i64 batches, rows, heads, columns;
  Extents extents = Extents::dense(rows, heads);
};

// A TMA descriptor (CUtensorMap) for such an array. MapRows explains "ragged".
TensorMap make_tensor_map(const void* data, ArrayShape shape, Box box, bool ragged = false);

}  // namespace fmha::runtime
