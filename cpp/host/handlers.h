// XLA's entry points.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "host/call.h"
#include "xla/ffi/api/c_api.h"

namespace fmha {

using AttributeMap = std::map<std::string, std::variant<bool, int64_t, float, std::string>>;

// XLA runs both stages on every call. The first may block; the second may be captured in a CUDA graph.
struct Handlers {
  XLA_FFI_Handler *initialize, *execute;
  void (*without_xla)(Call&, const AttributeMap&);
};

// By the custom call's target.
std::map<std::string, Handlers> handlers_by_target();

// What the handlers would load for this custom call on that GPU. Throws what they would report.
std::vector<KernelPlan> kernels_of_call(const std::string& target, std::vector<Array> operands,
                                        std::vector<Array> results, const AttributeMap& attributes,
                                        const Device& device);

}  // namespace fmha
