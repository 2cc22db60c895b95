// A specialised kernel and the shape of its launch.
#pragma once

#include <string>
#include <string_view>

#include "attention/params/backward.h"
#include "base/warp_tiling.h"

namespace fmha {

// What a kernel is compiled for, and what of that GPU it may use.
struct Target {
  int compute_capability;
  int instruction_set;  // As in ptx/target.h.
  int shared_bytes;
  bool misaligned_operands;  // As in base/operand.h.

  // How many blocks find shared memory on a multiprocessor. The driver takes 1 KiB for each.
  int room_for(int block_bytes) const { return (shared_bytes + 1024) / (block_bytes + 1024); }
};

struct KernelPlan {
  std::string name;    // Of the entry point.
  std::string source;  // A few lines that instantiate a kernel class.
  std::string architecture;
  int blocks, threads, shared_bytes;
  int cluster = 1;
  bool overlaps_previous = false;  // It then calls `ptx::wait_for_previous_kernel`.
};

// Writes a config struct as a C++ expression with designated initialisers.
class ConfigText {
 public:
  explicit ConfigText(std::string_view type) : text_(std::string(type) + "{") {}

  ConfigText& set(std::string_view field, int value) { return add(field, std::to_string(value)); }
  ConfigText& set(std::string_view field, bool value) { return add(field, value ? "true" : "false"); }
  ConfigText& set(std::string_view field, DType value);
  ConfigText& set(std::string_view field, Atom value);
  ConfigText& set(std::string_view field, const Pass& value);
  ConfigText& set(std::string_view field, const Features& value);
  ConfigText& set(std::string_view field, const Sharing& value);
  ConfigText& set(std::string_view field, const ConfigText& value) { return add(field, value.str()); }

  std::string str() const { return text_ + "}"; }

 private:
  ConfigText& add(std::string_view field, const std::string& value);

  std::string text_;
};

// A kernel class has `Params` and a static `run(params)`, and takes its config as its template argument.
struct KernelClass {
  std::string entry, header, name;
  std::string definitions = {};  // Of what the header only declares.
};

// A family's kernel for a problem: it holds a tile of one side's rows, and walks over blocks of the other's.
struct TiledKernel {
  KernelClass kernel;
  ConfigText config;
  int stationary_rows, block_rows;
  int slices;  // Blocks for each tile, or zero for a persistent kernel.
  int threads, shared_bytes;
};

struct TiledPass {
  Pass pass;
  DqAccumLayout sums;  // If the pass has any.
  TiledKernel tiled;
};

// How many blocks run together in a cluster, and how many must find registers on one multiprocessor.
struct Placement {
  int cluster = 1, resident = 1;
};

// Throws std::invalid_argument if the launch does not fit the target.
KernelPlan instantiate(const KernelClass& kernel, const ConfigText& config, const Target& target, i64 blocks,
                       int threads, int shared_bytes, Placement placement = {});

}  // namespace fmha
