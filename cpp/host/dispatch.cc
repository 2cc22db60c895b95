#include "host/dispatch.h"

#include <algorithm>

#include "host/devices.h"

namespace fmha {
namespace {

struct AtomFacts {
  Atom atom;
  std::string name;
  std::string weakest_device;  // The oldest with the atom, and the least shared memory of its generation.
  int compute_capability;
  bool (*takes)(const Needs&);
  std::string what_it_takes;
};

// The fastest first.
const std::vector<AtomFacts>& atoms() {
  static const std::vector<AtomFacts> all{
      {Atom::kAmpere, "ampere", "sm_86", 80, [](const Needs& p) { return p.dtype != DType::kFloat32; },
       "float16 and bfloat16, and in gemm also int8 and float64"},
      {Atom::kTf32, "tf32", "sm_86", 80,
       [](const Needs& p) { return p.dtype == DType::kFloat32 && !p.full_precision; },
       "float32 below precision=\"highest\""},
      {Atom::kTuring, "turing", "sm_75", 75,
       [](const Needs& p) { return p.dtype == DType::kFloat16 || p.dtype == DType::kInt8; },
       "float16, and in gemm also int8"},
      {Atom::kVolta, "volta", "sm_70", 70, [](const Needs& p) { return p.dtype == DType::kFloat16; },
       "float16"},
      {Atom::kDp4a, "dp4a", "sm_61", 61, [](const Needs& p) { return p.dtype == DType::kInt8; },
       "int8, in gemm"},
      {Atom::kFma, "fma", "sm_50", 50, [](const Needs&) { return true; }, "any dtype"},
  };
  return all;
}

const AtomFacts* forced_atom(const Needs& needs) {
  const auto found = std::ranges::find(atoms(), needs.forced, &AtomFacts::name);
  return found == atoms().end() ? nullptr : &*found;
}

std::string version(int compute_capability) {
  return std::to_string(compute_capability / 10) + "." + std::to_string(compute_capability % 10);
}

std::string cannot_force(const Needs& needs, const std::string& why) {
  return "cannot force \"" + needs.forced + "\": " + why +
         "; leave implementation out, and a kernel is chosen";
}

// A forced atom runs as it would on the weakest GPU that has it, so that a newer GPU tests that one's plans.
Choice force(const AtomFacts& atom, const Needs& needs, const Device& device) {
  require(device.compute_capability >= atom.compute_capability,
          cannot_force(needs, "it needs compute capability " + version(atom.compute_capability) +
                                  ", and this GPU has " + version(device.compute_capability)));
  const int shared_bytes = std::min(device.shared_bytes_per_block,
                                    described_devices().at(atom.weakest_device).shared_bytes_per_block);
  return {&kWarp,
          atom.atom,
          {device.compute_capability, atom.compute_capability, shared_bytes,
           needs.misaligned != Misaligned::kNone},
          "the atom is forced, with the instructions and the shared memory of " + atom.weakest_device};
}

// Why a family cannot run the problem here, or "".
std::string obstacle_to(const Verdict& verdict, const Needs& needs, int capability) {
  const Family& family = *verdict.family;
  if (!needs.forced.empty() && needs.forced != family.name)
    return "the " + needs.forced + " family is forced";
  if (capability != family.compute_capability) {
    return std::string("the ") + family.name + " kernels need compute capability " +
           version(family.compute_capability) + ", not " + version(capability);
  }
  if (!verdict.takes) return verdict.why;
  return needs.misaligned == Misaligned::kMatrices
             ? "XLA passes a slice in place at an address that TMA cannot load from "
               "(jax.lax.optimization_barrier on the slice makes it a copy)"
             : "";
}

}  // namespace

std::string Choice::instruction() const {
  return family == &kWarp ? std::ranges::find(atoms(), atom, &AtomFacts::atom)->name : family->instruction;
}

std::vector<std::string> forcible_names() {
  std::vector<std::string> names;
  for (const Family* family : kFamilies) names.push_back(family->name);
  for (const AtomFacts& atom : atoms()) names.push_back(atom.name);
  return names;
}

void check_forced(const Needs& needs) {
  if (needs.forced.empty() || needs.forced == kWarp.name) return;
  for (const Verdict& verdict : needs.verdicts) {
    if (needs.forced == verdict.family->name) return require(verdict.takes, cannot_force(needs, verdict.why));
  }
  const AtomFacts* atom = forced_atom(needs);
  require(atom, cannot_force(needs, "no family or atom has that name"));
  require(atom->takes(needs), cannot_force(needs, "that atom takes only " + atom->what_it_takes));
}

Choice dispatch(const Needs& needs, const Device& device) {
  check_forced(needs);
  const int capability = device.compute_capability;
  require_for_kernels(
      capability >= 50,
      "the CUDA kernels need compute capability 5.0 or later, and this GPU has " + version(capability));
  if (const AtomFacts* atom = forced_atom(needs)) return force(*atom, needs, device);

  const Target target{capability, capability, device.shared_bytes_per_block,
                      needs.misaligned != Misaligned::kNone};
  std::string obstacles;
  for (const Verdict& verdict : needs.verdicts) {
    const Family* family = verdict.family;
    const std::string obstacle = obstacle_to(verdict, needs, capability);
    if (obstacle.empty())
      return {family, {}, target, std::string("the GPU is a ") + family->architecture + ", " + verdict.why};
    require(needs.forced != family->name, cannot_force(needs, obstacle));
    obstacles += obstacle + "; ";
  }
  const AtomFacts& atom = *std::ranges::find_if(atoms(), [&](const AtomFacts& candidate) {
    return capability >= candidate.compute_capability && candidate.takes(needs);
  });
  return {&kWarp, atom.atom, target,
          obstacles + atom.name + " is this GPU's fastest atom for the dtype and precision"};
}

}  // namespace fmha
