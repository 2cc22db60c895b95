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

// Each target has a twin with this suffix, which has no initialize stage: XLA's part of that stage alone
// takes the host longer than the rest of a call. The twin loads its kernels as it first executes. That can
// deadlock with a collective on another device, so only programs for one device use it.
inline const std::string kOneDeviceSuffix = ".one_device";

inline const Operation& operation_named(const std::string& target) {
  for (const Operation* operation : kOperations) {
    if (operation->target == target || operation->target + kOneDeviceSuffix == target) return *operation;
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
