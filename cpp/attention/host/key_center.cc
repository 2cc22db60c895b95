// The call that finds the keys' centers for the backward pass: its table, its plan and its handler.
#include "attention/params/key_center.h"

#include <bit>

#include "attention/host/layout.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

constexpr Operand kKeyCenterOperands[] = {{.name = "key", .axes = "SKH", .dtype = "first", .required = true},
                                          {"seen", "KS", "bool"}};

struct KeyCenterAttributes {
  int64_t reach;  // No query sees a key from this one on.
  FMHA_FIELDS(KeyCenterAttributes, reach);
};

struct KeyCenterProblem {
  DType dtype;
  i64 heads;  // Of the whole batch.
  i64 head_dim;
  int groups;
  Misaligned misaligned;

  auto operator<=>(const KeyCenterProblem&) const = default;
};

struct KeyCenterPlan {
  Choice choice;
  KernelPlan kernel;

  std::vector<KernelPlan> kernels() const { return {kernel}; }
};

void check_supported(const KeyCenterProblem& problem) {
  require(problem.dtype <= DType::kFloat32 && problem.groups > 0, "the keys must be floats, and some seen");
}

KeyCenterPlan plan_key_center(const KeyCenterProblem& problem, const Device& device) {
  check_supported(problem);
  const int dim = problem.head_dim;
  const int lanes = least(std::bit_ceil<u32>(ceil_div(dim, KeyCenterConfig::kLaneColumns)), kWarpSize);
  // The kernel is bound by load latency, so all samples are in flight at once if they can be.
  const int warps = ceil_div(problem.groups * lanes, KeyCenterConfig::kGroupsInFlight * kWarpSize);
  const KeyCenterConfig config{problem.dtype, dim, lanes, least(std::bit_ceil<u32>(warps), 16)};
  const Choice choice = dispatch({problem.dtype, true, "", problem.misaligned, {}}, device);
  return {choice, instantiate({"attention_key_center", "attention/auxiliary/find_key_center.h",
                               "FindKeyCenter", source_of(config)},
                              choice.target, problem.heads, config.warps * kWarpSize, config.shared_bytes(),
                              {.start = Start::kEarly})};
}

// The results are `centers` and `flags`, as in KeyCenterParams.
void attention_key_center(Call& call) {
  call.attributes<HeadLayout>().select(call.operands[0], HeadLayout::kKey);
  const Operands<kKeyCenterOperands> given{call.operands};
  const Array &key = given["key"], &seen = given["seen"];
  call.check_operands(kKeyCenterOperands, key.batch(3), {});
  const int keys = key.last(3),
            reach = std::clamp<i64>(call.attributes<KeyCenterAttributes>().reach, 0, keys);
  // Two keys of each group are sampled. More would cost time, and gain nothing beside a row's own spread.
  const int groups = least(ceil_div(reach, 16), 256);
  const KeyCenterProblem problem{key.dtype(), key.size() / keys / key.last(1), key.last(1), groups,
                                 call.misaligned({&key})};
  const KeyCenterPlan* plan = plan_to_launch<plan_key_center>(call, problem);
  if (!plan) return;

  launch(plan->kernel, call.stream,
         KeyCenterParams{.key = key.data,
                         .seen = seen.as<bool>(),
                         .centers = call.results.at(0).rows_to_write(key.bytes() / keys),
                         .flags = call.results.at(1).values_to_write<bool>(problem.heads),
                         .extents = key.extents(),
                         .heads = int(key.last(2)),
                         .reach = reach,
                         .groups = groups,
                         .group_size = ceil_div(reach, groups)});
}

}  // namespace

const Operation kAttentionKeyCenter{"jax_fmha_attention_key_center", kKeyCenterOperands, false,
                                    field_names<KeyCenterAttributes>(), attention_key_center};

}  // namespace fmha
