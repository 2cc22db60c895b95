// Compiles CUDA C++ to machine code. It needs no GPU and no driver.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/library.h"

namespace fmha::runtime {

// Contents by include path.
using Headers = std::map<std::string, std::string>;

struct Binary {
  std::string cubin;
  std::string log;  // With ptxas's report of registers and spills, unless NVRTC's own cache had the kernel.
  bool from_disk = false;
};

class Nvrtc {
 public:
  // Throws std::runtime_error if the release is too old for the kernels' source.
  explicit Nvrtc(const std::filesystem::path& library);

  // The version and the library's size, for cache keys and error messages.
  const std::string& identity() const { return identity_; }

  // Throws std::runtime_error if this release has no such target, and says what to install.
  void check_target(const std::string& architecture) const;

  // Throws likewise if a driver of this `driver_version()` cannot load what this release compiles.
  void check_driver(int version) const;

  // Thread-safe. Throws std::runtime_error with the compiler's messages.
  Binary compile(const std::string& source, const Headers& headers,
                 const std::vector<std::string>& flags) const;

 private:
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const;

  Library library_;
  int major_;
  std::string identity_;
};

}  // namespace fmha::runtime
