// The process's loaded kernels, for each device.
#pragma once

#include <string>

#include "runtime/compiler.h"
#include "runtime/driver.h"

namespace fmha::runtime {

// Called once, before any kernel is wanted. Nothing is opened until then.
void set_compiler_paths(CompilerPaths paths);

// The kernel in the current context, compiled and loaded on first use. Thread-safe.
Function get_kernel(const std::string& source, const std::string& architecture, const std::string& name,
                    int shared_bytes);

}  // namespace fmha::runtime
