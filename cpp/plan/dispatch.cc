#include "plan/dispatch.h"

#include <algorithm>

#include "plan/devices.h"

namespace fmha {
namespace {

struct AtomFacts {
  Atom atom;
  std::string name;
  std::string
      weakest_device;  // The oldest that has the atom, with the least shared memory of its generation.
  int compute_capability;
  bool (*takes)(const AttentionProblem&);
  std::string what_it_takes;
};

// The fastest first.
const std::vector<AtomFacts>& atoms() {
  using Problem = const AttentionProblem&;
  static const std::vector<AtomFacts> all{
      {Atom::kAmpere, "ampere", "sm_86", 80, [](Problem p) { return p.dtype != DType::kFloat32; },
       "float16 and bfloat16"},
      {Atom::kTf32, "tf32", "sm_86", 80,
       [](Problem p) { return p.dtype == DType::kFloat32 && !p.full_precision; },
       "float32 below precision=\"highest\""},
      {Atom::kTuring, "turing", "sm_75", 75, [](Problem p) { return p.dtype == DType::kFloat16; }, "float16"},
      {Atom::kVolta, "volta", "sm_70", 70, [](Problem p) { return p.dtype == DType::kFloat16; }, "float16"},
      {Atom::kFma, "fma", "sm_50", 50, [](Problem) { return true; }, "any dtype"},
  };
  return all;
}

const AtomFacts* forced_atom(const AttentionProblem& problem) {
  const auto found = std::ranges::find(atoms(), problem.forced, &AtomFacts::name);
  return found == atoms().end() ? nullptr : &*found;
}

// Why the sm90 kernels cannot take the problem, or empty if they can.
std::string obstacle_to_sm90(const AttentionProblem& problem) {
  if (problem.dtype == DType::kFloat32) return "the sm90 kernels take float16 and bfloat16, not float32";
  for (const i64 dim : {problem.head_dim, problem.value_dim}) {
    if (dim % 8 != 0 || dim > 256) {
      return "the sm90 kernels take head dims that are multiples of 8 up to 256, not " + std::to_string(dim);
    }
  }
  return "";
}

std::string version(int compute_capability) {
  return std::to_string(compute_capability / 10) + "." + std::to_string(compute_capability % 10);
}

std::string cannot_force(const AttentionProblem& problem) {
  return "cannot force \"" + problem.forced + "\": ";
}

// A forced atom runs as it would on the weakest GPU that has it, so that a newer GPU tests that one's plans.
Choice force(const AtomFacts& atom, const AttentionProblem& problem, const Device& device) {
  require(device.compute_capability >= atom.compute_capability,
          cannot_force(problem) + "it needs compute capability " + version(atom.compute_capability) +
              ", and this GPU has " + version(device.compute_capability));
  const int shared_bytes = std::min(device.shared_bytes_per_block,
                                    described_devices().at(atom.weakest_device).shared_bytes_per_block);
  return {Family::kWarp,
          atom.atom,
          {device.compute_capability, atom.compute_capability, shared_bytes},
          "the atom is forced, with the instructions and the shared memory of " + atom.weakest_device};
}

}  // namespace

std::string Choice::family_name() const { return family == Family::kSm90 ? "sm90" : "warp"; }

std::string Choice::atom_name() const {
  return family == Family::kSm90 ? "wgmma" : std::ranges::find(atoms(), atom, &AtomFacts::atom)->name;
}

std::vector<std::string> forcible_names() {
  std::vector<std::string> names{"sm90", "warp"};
  for (const AtomFacts& atom : atoms()) names.push_back(atom.name);
  return names;
}

void check_supported(const AttentionProblem& problem) {
  check_limits(problem);
  if (problem.forced.empty() || problem.forced == "warp") return;
  if (problem.forced == "sm90") {
    const std::string obstacle = obstacle_to_sm90(problem);
    return require(obstacle.empty(), cannot_force(problem) + obstacle);
  }
  const AtomFacts* atom = forced_atom(problem);
  require(atom, cannot_force(problem) + "no family or atom has that name");
  require(atom->takes(problem), cannot_force(problem) + "that atom takes only " + atom->what_it_takes);
}

Choice dispatch(const AttentionProblem& problem, const Device& device) {
  check_supported(problem);
  const int capability = device.compute_capability;
  require(capability >= 50,
          "the CUDA kernels need compute capability 5.0 or later, and this GPU has " + version(capability));
  if (const AtomFacts* atom = forced_atom(problem)) return force(*atom, problem, device);

  const Target target{capability, capability, device.shared_bytes_per_block};
  const std::string obstacle =
      problem.forced == "warp" ? "the warp family is forced"
      : capability != 90       ? "the sm90 kernels need compute capability 9.0, not " + version(capability)
                               : obstacle_to_sm90(problem);
  if (obstacle.empty()) {
    return {Family::kSm90,
            {},
            target,
            "the GPU is a Hopper, the values are 16-bit, and the head dims are multiples of 8 up to 256"};
  }
  require(problem.forced != "sm90", cannot_force(problem) + obstacle);
  const AtomFacts& atom = *std::ranges::find_if(atoms(), [&](const AtomFacts& candidate) {
    return capability >= candidate.compute_capability && candidate.takes(problem);
  });
  return {Family::kWarp, atom.atom, target,
          obstacle + "; " + atom.name + " is this GPU's fastest atom for the dtype and precision"};
}

}  // namespace fmha
