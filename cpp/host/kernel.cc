#include "host/kernel.h"

#include <limits>
#include <stdexcept>

namespace fmha {

ConfigText& ConfigText::set(std::string_view field, DType value) {
  constexpr const char* kNames[] = {"DType::kFloat16", "DType::kBFloat16", "DType::kFloat32",
                                    "DType::kFloat64", "DType::kInt8",     "DType::kInt32"};
  return add(field, kNames[int(value)]);
}

ConfigText& ConfigText::set(std::string_view field, Atom value) {
  constexpr const char* kNames[] = {"Atom::kAmpere", "Atom::kTuring", "Atom::kVolta",
                                    "Atom::kTf32",   "Atom::kFma",    "Atom::kDp4a"};
  return add(field, kNames[int(value)]);
}

ConfigText& ConfigText::set(std::string_view field, const Pass& value) {
  return set(field, ConfigText("Pass")
                        .set("query_gradient", value.query_gradient)
                        .set("key_gradient", value.key_gradient)
                        .set("value_gradient", value.value_gradient)
                        .set("in_splits", value.in_splits)
                        .set("head_by_head", value.head_by_head)
                        .set("in_order", value.in_order));
}

// Only what is on, so that a plain kernel's source stays short.
ConfigText& ConfigText::set(std::string_view field, const Features& value) {
  ConfigText text("Features");
  for (const auto& [name, on] : {std::pair{"bounds", value.bounds},
                                 {"segments", value.segments},
                                 {"mask", value.mask},
                                 {"softcap", value.softcap},
                                 {"alibi", value.alibi},
                                 {"sinks", value.sinks},
                                 {"dropout", value.dropout},
                                 {"traced_scale", value.traced_scale},
                                 {"centers_keys", value.centers_keys},
                                 {"scale_gradient", value.scale_gradient},
                                 {"key_flags", value.key_flags}}) {
    if (on) text.set(name, true);
  }
  if (const BiasFormat& bias = value.bias; bias.present) {
    text.set("bias", ConfigText("BiasFormat")
                         .set("present", true)
                         .set("dtype", bias.dtype)
                         .set("by_query", bias.by_query)
                         .set("by_key", bias.by_key)
                         .set("run", bias.run)
                         .set("stages", bias.stages));
  }
  if (value.bias_gradient) text.set("bias_gradient", true);
  if (const ModFeatures& mods = value.mods; mods.score || mods.mask) {
    text.set("mods", ConfigText("ModFeatures")
                         .set("score", mods.score)
                         .set("mask", mods.mask)
                         .set("slope", mods.slope)
                         .set("gradient_reads", mods.gradient_reads));
  }
  if (value.sharing.operands || value.sharing.runs) text.set("sharing", value.sharing);
  if (value.packed_gqa_heads > 1) text.set("packed_gqa_heads", value.packed_gqa_heads);
  return set(field, text);
}

ConfigText& ConfigText::set(std::string_view field, const Sharing& value) {
  return set(field, ConfigText("Sharing").set("operands", value.operands).set("runs", value.runs));
}

ConfigText& ConfigText::add(std::string_view field, const std::string& value) {
  text_.append(text_.back() == '{' ? "." : ", .").append(field).append(" = ").append(value);
  return *this;
}

KernelPlan instantiate(const KernelClass& kernel, const ConfigText& config, const Target& target, i64 blocks,
                       int threads, int shared_bytes, Placement placement) {
  const std::string& entry = kernel.entry;
  if (shared_bytes > target.shared_bytes) {
    throw std::invalid_argument(entry + " needs " + std::to_string(shared_bytes) +
                                " bytes of shared memory, and this GPU has " +
                                std::to_string(target.shared_bytes));
  }
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(entry + " needs " + std::to_string(blocks) +
                                " blocks, more than a grid holds");
  }
  std::string source = "#define FMHA_INSTRUCTION_SET " + std::to_string(target.instruction_set) + "\n";
  if (target.misaligned_operands) source += "#define FMHA_MISALIGNED_OPERANDS\n";
  source += "#include \"" + kernel.header + "\"\nusing namespace fmha;\n" + kernel.definitions;
  source += "using Kernel = " + kernel.name + "<" + config.str() + ">;\n";
  // TMA reads its tensor maps in place, which takes this qualifier; the oldest targets lack it.
  const std::string in_place = target.instruction_set >= 90 ? "__grid_constant__ " : "";
  source += "extern \"C\" __global__ ";
  if (placement.cluster > 1) source += "__cluster_dims__(" + std::to_string(placement.cluster) + ", 1, 1) ";
  source += "__launch_bounds__(" + std::to_string(threads) + ", " + std::to_string(placement.resident) +
            ") void " + entry + "(const " + in_place + "Kernel::Params params) { Kernel::run(params); }\n";
  // wgmma and setmaxnreg exist only in the architecture-specific target.
  const std::string suffix = target.compute_capability == 90 ? "a" : "";
  return {entry,
          source,
          "sm_" + std::to_string(target.compute_capability) + suffix,
          int(blocks),
          threads,
          shared_bytes,
          placement.cluster};
}

}  // namespace fmha
