// Loads and launches planned kernels.
#pragma once

#include "plan/kernel.h"
#include "runtime/kernels.h"

namespace fmha {

inline runtime::Function load(const KernelPlan& kernel) {
  return runtime::get_kernel(kernel.source, kernel.architecture, kernel.name, kernel.shared_bytes);
}

// Compiles them side by side.
inline void load_all(const std::vector<KernelPlan>& kernels) {
  std::vector<std::future<void>> compilations;
  for (const KernelPlan& kernel : kernels)
    compilations.push_back(runtime::compile_ahead(kernel.source, kernel.architecture));
  for (const KernelPlan& kernel : kernels) load(kernel);
}

template <class Params>
void launch(const KernelPlan& kernel, runtime::Stream stream, const Params& params) {
  runtime::launch(load(kernel), kernel.blocks, kernel.threads, kernel.shared_bytes, stream, &params);
}

}  // namespace fmha
