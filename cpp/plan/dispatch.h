// Chooses a family of kernels and an atom, from the problem and the device alone.
#pragma once

#include <string>
#include <vector>

#include "core/device.h"
#include "core/warp_tiling.h"
#include "plan/kernel.h"
#include "plan/problem.h"

namespace fmha {

enum class Family { kSm90, kWarp };

struct Choice {
  Family family;
  Atom atom;  // Of the warp family.
  Target target;
  std::string reason;

  std::string family_name() const;
  std::string atom_name() const;
};

// What `AttentionProblem::forced` may name.
std::vector<std::string> forcible_names();

// These throw std::invalid_argument, with a message for the user. The first refuses what no device would
// take.
void check_supported(const AttentionProblem& problem);
Choice dispatch(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
