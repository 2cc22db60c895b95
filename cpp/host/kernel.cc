#include "host/kernel.h"

#include <limits>

namespace fmha {

KernelPlan instantiate(const KernelClass& kernel, const Target& target, i64 blocks, int threads,
                       int shared_bytes, Placement placement) {
  using std::to_string;
  const std::string& entry = kernel.entry;
  require(shared_bytes <= target.shared_bytes, entry + " needs " + to_string(shared_bytes) +
                                                   " bytes of shared memory, and this GPU has " +
                                                   to_string(target.shared_bytes));
  require(blocks <= std::numeric_limits<int>::max(),
          entry + " needs " + to_string(blocks) + " blocks, more than a grid holds");
  std::string source = "#define FMHA_INSTRUCTION_SET " + to_string(target.instruction_set) + "\n";
  if (target.misaligned_operands) source += "#define FMHA_MISALIGNED_OPERANDS\n";
  source += "#include \"" + kernel.header + "\"\nusing namespace fmha;\n" + kernel.definitions;
  source += "using Kernel = " + kernel.name + "<" + kernel.config + ">;\n";
  // TMA reads its tensor maps in place, which takes this qualifier; the oldest targets lack it.
  const std::string in_place = target.instruction_set >= 90 ? "__grid_constant__ " : "";
  const std::string wait = placement.start == Start::kEarly
                               ? "ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start(); "
                               : "";
  source += "extern \"C\" __global__ ";
  if (placement.cluster > 1) source += "__cluster_dims__(" + to_string(placement.cluster) + ", 1, 1) ";
  source += "__launch_bounds__(" + to_string(threads) + ", " + to_string(placement.resident) + ") void " +
            entry + "(const " + in_place + "Kernel::Params params) { " + wait + "Kernel::run(params); }\n";
  // wgmma and setmaxnreg exist only in the architecture-specific target.
  const std::string architecture =
      "sm_" + to_string(target.compute_capability) + (target.compute_capability == 90 ? "a" : "");
  const bool overlaps = placement.start != Start::kAfterPrevious && target.instruction_set >= 90;
  return {entry, source, architecture, int(blocks), threads, shared_bytes, placement.cluster, overlaps};
}

}  // namespace fmha
