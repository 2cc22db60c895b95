#include "plan/kernel.h"

#include <limits>
#include <stdexcept>

namespace fmha {

ConfigText& ConfigText::set(std::string_view field, DType value) {
  return add(field, value == DType::kFloat16 ? "DType::kFloat16" : "DType::kBFloat16");
}

ConfigText& ConfigText::add(std::string_view field, const std::string& value) {
  text_.append(text_.back() == '{' ? "." : ", .").append(field).append(" = ").append(value);
  return *this;
}

KernelPlan instantiate(const KernelClass& kernel, const ConfigText& config, const Device& device, i64 blocks,
                       int threads, int shared_bytes) {
  const std::string entry(kernel.entry);
  if (shared_bytes > device.shared_bytes_per_block) {
    throw std::invalid_argument(entry + " needs " + std::to_string(shared_bytes) +
                                " bytes of shared memory, and this GPU has " +
                                std::to_string(device.shared_bytes_per_block));
  }
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(entry + " needs " + std::to_string(blocks) +
                                " blocks, more than a grid holds");
  }
  std::string source = "#include \"" + std::string(kernel.header) + "\"\nusing namespace fmha;\n";
  source += "using Kernel = " + std::string(kernel.name) + "<" + config.str() + ">;\n";
  source += "extern \"C\" __global__ __launch_bounds__(" + std::to_string(threads) + ", 1) void " + entry +
            "(const __grid_constant__ Kernel::Params params) { Kernel::run(params); }\n";
  // wgmma and setmaxnreg exist only in the architecture-specific target.
  const std::string suffix = device.compute_capability == 90 ? "a" : "";
  return {entry,       source,  "sm_" + std::to_string(device.compute_capability) + suffix,
          int(blocks), threads, shared_bytes};
}

}  // namespace fmha
