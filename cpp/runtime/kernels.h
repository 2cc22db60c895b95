// The process's loaded kernels, for each device.
#pragma once

#include <future>
#include <string>

#include "runtime/compiler.h"
#include "runtime/driver.h"

namespace fmha::runtime {

// Call both before the first `get_kernel` or `compile_ahead`. NVRTC and the cache are opened only then.
void set_compiler_paths(CompilerPaths paths);
void set_cache_policy(CachePolicy policy);

// The kernel in the current context, compiled and loaded on first use. Thread-safe.
Function get_kernel(const std::string& source, const std::string& architecture, const std::string& name,
                    int shared_bytes);

// Starts to compile the kernel on another thread, unless that was done before. The future's destructor
// blocks until it is done, and drops any error: `get_kernel` tries again and reports it.
std::future<void> compile_ahead(const std::string& source, const std::string& architecture);

}  // namespace fmha::runtime
