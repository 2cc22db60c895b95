// Compiles source to a cubin: tries the memory cache, then the disk cache, then NVRTC.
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

struct CachePolicy {
  int64_t most_bytes = int64_t(1) << 30;
  bool required = false;  // A cache miss is an error.
};

// Thread-safe.
class Compiler {
 public:
  Compiler(const CompilerPaths& paths, const CachePolicy& policy);

  const Binary& compile(const std::string& source, const std::string& architecture);

  const Nvrtc& nvrtc() const { return nvrtc_; }

 private:
  Nvrtc nvrtc_;
  Headers headers_;
  Digest environment_;  // Hash of NVRTC's identity and all headers.
  DiskCache disk_;
  bool requires_cached_;
  OnceMap<std::pair<std::string, std::string>, Binary> binaries_;
};

}  // namespace fmha::runtime
