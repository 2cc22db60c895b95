// A specialised kernel and the shape of its launch.
#pragma once

#include <stdexcept>
#include <string>

#include "host/fields.h"

namespace fmha {

// Throws std::invalid_argument, whose message is for the user.
inline void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

// For a limit that only the kernels have.
inline void require_for_kernels(bool condition, const std::string& limit) {
  if (!condition) throw std::invalid_argument(limit + "; implementation=\"xla\" has no such limit");
}

// What a kernel is compiled for, and what of that GPU it may use.
struct Target {
  int compute_capability;
  int instruction_set;  // As in ptx/target.h.
  int shared_bytes;
  bool misaligned_operands;  // As in base/operand.h.

  // The occupancy that shared memory allows. The driver takes 1 KiB for each block.
  int resident_blocks(int block_bytes) const { return (shared_bytes + 1024) / (block_bytes + 1024); }
};

struct KernelPlan {
  std::string name;    // Of the entry point.
  std::string source;  // A few lines that instantiate a kernel class.
  std::string architecture;
  int blocks, threads, shared_bytes;
  int cluster = 1;
  bool overlaps_previous = false;  // As in runtime::Launch.
};

// A kernel class has `Params` and a static `run(params)`, and takes its config as its template argument.
struct KernelClass {
  std::string entry, header, name;
  std::string config;            // From `source_of`.
  std::string definitions = {};  // Of what the header only declares.
};

// When a kernel's blocks may start. Programmatic dependent launch needs sm_90; before it, no kernel starts
// early.
enum class Start {
  kAfterPrevious,
  kEarly,        // They wait for the previous kernel before they run, which hides only the launch.
  kOverlapping,  // The kernel does its own waiting; see `ptx::wait_for_previous_kernel`.
};

// How many blocks run together in a cluster, and how many must find registers on one multiprocessor.
struct Placement {
  int cluster = 1, resident = 1;
  Start start = Start::kAfterPrevious;
};

// Throws std::invalid_argument if the launch does not fit the target.
KernelPlan instantiate(const KernelClass& kernel, const Target& target, i64 blocks, int threads,
                       int shared_bytes, Placement placement = {});

}  // namespace fmha
