// Chooses a family of kernels and an atom, from the problem and the device alone.
#pragma once

#include <string>
#include <vector>

#include "base/device.h"
#include "base/warp_tiling.h"
#include "host/kernel.h"

namespace fmha {

enum class Family { kSm90, kWarp };

// Whether XLA passes an operand in place at an address that is not aligned for the usual loads.
enum class Misaligned {
  kNone,
  kOthers,    // Only operands that threads can load themselves, in either family.
  kMatrices,  // One that the sm90 family must load with TMA.
};

// What an operation says of a problem, for the choice.
struct Needs {
  DType dtype;
  bool full_precision;  // Float32 operands must not be rounded to TF32.
  std::string forced;   // The name of a family or an atom, or empty to leave the choice to `dispatch`.
  Misaligned misaligned;
  bool suits_sm90;
  std::string why;  // Why it does, or does not.
};

struct Choice {
  Family family;
  Atom atom;  // Of the warp family.
  Target target;
  std::string reason;

  std::string family_name() const;
  std::string atom_name() const;
};

// What `Needs::forced` may name.
std::vector<std::string> forcible_names();

// These throw std::invalid_argument, with a message for the user. The second refuses what no device would
// take.
void require(bool condition, const std::string& message);
void check_forced(const Needs& needs);
Choice dispatch(const Needs& needs, const Device& device);

}  // namespace fmha
