// Source to cubin, through the memory cache, the disk cache and NVRTC in that order.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "runtime/digest.h"
#include "runtime/disk_cache.h"
#include "runtime/nvrtc.h"
#include "runtime/once_map.h"

namespace fmha::runtime {

struct CompilerPaths {
  std::filesystem::path nvrtc;  // Empty where none is installed.
  std::filesystem::path headers, cache;
};

// Thread-safe.
class Compiler {
 public:
  explicit Compiler(const CompilerPaths& paths);

  // The log is empty if the kernel came from disk.
  const Binary& compile(const std::string& source, const std::string& architecture);

 private:
  Nvrtc nvrtc_;
  Headers headers_;
  Digest environment_;  // Of the compiler and all headers.
  DiskCache disk_;
  OnceMap<std::pair<std::string, std::string>, Binary> binaries_;
};

}  // namespace fmha::runtime
