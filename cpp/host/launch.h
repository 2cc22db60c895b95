// Loads and launches planned kernels.
#pragma once

#include <algorithm>

#include "host/call.h"
#include "host/kernel.h"
#include "runtime/kernels.h"
#include "runtime/once_map.h"

namespace fmha {

inline runtime::Function load(const KernelPlan& kernel) {
  return runtime::get_kernel(kernel.source, kernel.architecture, kernel.name, kernel.shared_bytes);
}

// Compiles them in parallel.
inline void load_all(const std::vector<KernelPlan>& kernels) {
  std::vector<std::future<void>> compilations;
  for (const KernelPlan& kernel : kernels)
    compilations.push_back(runtime::compile_ahead(kernel.source, kernel.architecture));
  for (const KernelPlan& kernel : kernels) load(kernel);
}

// The plan for the current device, with its kernels loaded, or null if the call is not to launch them.
// Planning takes longer than a small kernel runs, so plans are cached.
template <auto kPlanner, class Problem, class Plan = decltype(kPlanner(Problem{}, Device{}))>
const Plan* plan_to_launch(const Call& call, const Problem& problem) {
  if (DryRun* dry_run = call.dry_run) {
    if (!call.is_symbolic()) check_supported(problem);
    if (!dry_run->device) return nullptr;
    const Plan plan = kPlanner(problem, *dry_run->device);
    dry_run->choice = plan.choice, dry_run->kernels = plan.kernels();
    return nullptr;
  }
  static auto& plans = *new runtime::OnceMap<std::pair<u64, Problem>, Plan>;
  const Plan& plan = plans.get({runtime::current_context_id(), problem}, [&] {
    Device device = runtime::current_device();
    Plan made = kPlanner(problem, device);
    // The query for the largest cluster loads a kernel, which most programs can do without.
    if (std::ranges::any_of(made.kernels(), [](const KernelPlan& kernel) { return kernel.cluster > 1; })) {
      device.largest_cluster = runtime::current_largest_cluster();
      made = kPlanner(problem, device);
    }
    load_all(made.kernels());
    return made;
  });
  return call.only_loads ? nullptr : &plan;
}

template <class Params>
void launch(const KernelPlan& kernel, runtime::Stream stream, const Params& params) {
  runtime::launch(load(kernel),
                  {kernel.blocks, kernel.threads, kernel.shared_bytes, kernel.overlaps_previous}, stream,
                  &params);
}

}  // namespace fmha
