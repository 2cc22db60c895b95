#include "attention/host/key_center.h"

#include <bit>

#include "attention/params/key_center.h"

namespace fmha {

// More would cost time, and gain nothing beside the spread of a row's own keys.
int key_groups(i64 keys) { return least(ceil_div(int(keys), 16), 256); }

KeyCenterPlan plan_key_center(const KeyCenterProblem& problem, const Device& device) {
  const int dim = problem.head_dim;
  const int lanes = least(std::bit_ceil<u32>(ceil_div(dim, KeyCenterConfig::kLaneColumns)), kWarpSize);
  // The time is that of a few loads' latency, so all samples are in flight at once if they can be.
  const int warps = ceil_div(int(problem.groups) * lanes, KeyCenterConfig::kGroupsInFlight * kWarpSize);
  const KeyCenterConfig config{problem.dtype, dim, lanes, least(std::bit_ceil<u32>(warps), 16)};
  const ConfigText text = ConfigText("KeyCenterConfig")
                              .set("dtype", config.dtype)
                              .set("head_dim", config.head_dim)
                              .set("row_lanes", config.row_lanes)
                              .set("warps", config.warps);
  const Needs needs{problem.dtype, true, "warp", problem.misaligned, false, ""};
  return {instantiate({"attention_key_center", "attention/auxiliary/find_key_center.h", "FindKeyCenter"},
                      text, dispatch(needs, device).target, problem.heads, config.warps * kWarpSize,
                      config.shared_bytes())};
}

}  // namespace fmha
