// Chooses a family of kernels and an atom, from the problem and the device alone.
#pragma once

#include <string>
#include <vector>

#include "base/device.h"
#include "host/kernel.h"

namespace fmha {

// A family for one architecture loads with TMA, and has one MMA instruction. The warp family runs on any GPU,
// with a choice of atoms.
struct Family {
  const char* name;
  int compute_capability;
  const char *architecture, *instruction;
};

inline constexpr Family kSm90{"sm90", 90, "Hopper", "wgmma"}, kWarp{"warp", 0, nullptr, nullptr};
inline constexpr const Family* kFamilies[] = {&kSm90, &kWarp};

// Whether XLA passes an operand in place at an address that is not aligned for the usual loads.
enum class Misaligned {
  kNone,
  kOthers,    // Only operands that threads can load themselves, in any family.
  kMatrices,  // One that TMA would load.
};

// Whether a family's kernels take a problem, and why.
struct Verdict {
  const Family* family;
  bool takes;
  std::string why;
};

// What an operation says of a problem, for the choice.
struct Needs {
  DType dtype;
  bool full_precision;  // Float32 operands must not be rounded to TF32.
  std::string forced;   // The name of a family or an atom, or empty to leave the choice to `dispatch`.
  Misaligned misaligned;
  std::vector<Verdict> verdicts;  // Of the families other than warp, which takes what they leave.
};

struct Choice {
  const Family* family;
  Atom atom;  // Of the warp family.
  Target target;
  std::string reason;

  std::string instruction() const;
};

// What `Needs::forced` may name.
std::vector<std::string> forcible_names();

// These throw std::invalid_argument. The first refuses what no device would take.
void check_forced(const Needs& needs);
Choice dispatch(const Needs& needs, const Device& device);

}  // namespace fmha
