// Every custom call. Each is defined in its operation's host folder.
#pragma once

#include <map>

#include "host/call.h"

namespace fmha {

extern const Operation kAttentionForward, kAttentionBackward, kAttentionShiftGradient, kAttentionKeyCenter,
    kAttentionTangent, kQuantizedMatmul, kDenseMatmul;

inline constexpr const Operation* kOperations[] = {
    &kAttentionForward,   &kAttentionBackward, &kAttentionShiftGradient,
    &kAttentionKeyCenter, &kAttentionTangent,  &kQuantizedMatmul,
    &kDenseMatmul};

inline const Operation& operation_named(const std::string& target) {
  for (const Operation* operation : kOperations) {
    if (operation->target == target) return *operation;
  }
  throw std::invalid_argument("this release has no handler " + target);
}

// XLA's entry points, both of which run on every call. The first may block; the second may be captured in a
// CUDA graph.
struct Handlers {
  void *initialize, *execute;
};

std::map<std::string, Handlers> handlers_by_target();

}  // namespace fmha
