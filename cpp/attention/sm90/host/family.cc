// The sm90 family's row, and which problems it takes.
#include "attention/sm90/host/family.h"

namespace fmha {
namespace {

constexpr int kWidestHead = 576;  // A tile of Q then takes most of the shared memory.
constexpr int kWidestLatentValue = 512;
constexpr int kWidestTf32Head = 128;  // The backward pass's two stationary tiles then take most of it.

// A short call that may have a backward pass stays with the family that has the short one.
bool is_bound_by_memory(const AttentionProblem& problem) {
  if (!problem.is_short()) return problem.only_decodes();
  const i64 rows = problem.queries * problem.packed_gqa_heads(fragment::kWarpgroupRows);
  return !problem.is_forward_only() || rows <= fragment::kWarpgroupRows || problem.reproducible ||
         problem.features.dropout || problem.most_keys_seen() < kLongContext;
}

Verdict sm90_verdict(const AttentionProblem& problem) {
  const auto refuse = [](const std::string& why) { return Verdict{&kSm90, false, why}; };
  const bool tf32 = problem.dtype == DType::kFloat32;
  if (tf32 && problem.kv.page_size) return refuse("the sm90 kernels take no pages of float32");
  if (tf32 && problem.direction == Direction::kTangent)
    return refuse("the sm90 tangent kernel takes no float32");
  if (tf32 && problem.full_precision)
    return refuse("the sm90 kernels round float32 to TF32, which precision=\"highest\" forbids");
  const int widest = tf32 ? kWidestTf32Head : kWidestHead;
  const std::string dims = "multiples of 8 up to " + std::to_string(widest) + (tf32 ? " in float32" : "");
  for (const i64 dim : {problem.head_dim, problem.value_dim}) {
    if (dim % 8 != 0 || dim > widest)
      return refuse("the sm90 kernels take head dims that are " + dims + ", not " + std::to_string(dim));
  }
  if (problem.kv.latent && (problem.value_dim > kWidestLatentValue || problem.features.dropout)) {
    return refuse("the sm90 kernel for a latent cache takes a value_dim up to " +
                  std::to_string(kWidestLatentValue) + ", and no dropout");
  }
  if (problem.forced != kSm90.name && !problem.kv.latent && is_bound_by_memory(problem)) {
    return refuse((problem.features.flat ? "one query for each example"
                                         : "up to " + std::to_string(kMostShortQueries) + " queries") +
                  std::string(" would leave most of an sm90 tile empty"));
  }
  return {&kSm90, true,
          std::string(tf32 ? "the precision allows TF32" : "the values are 16-bit") +
              ", and the head dims are " + dims};
}

}  // namespace

const AttentionFamily kSm90Attention{.family = &kSm90,
                                     .start = Start::kEarly,
                                     .decodes = false,
                                     .orders_dq = true,
                                     .streams_both_sides = true,
                                     .lists_latent_tiles = true,
                                     .has_int8_scores = true,
                                     .verdict = sm90_verdict,
                                     .forward = sm90_forward,
                                     .backward = sm90_backward,
                                     .launch_forward = launch_sm90_forward,
                                     .launch_backward = launch_sm90_backward,
                                     .tangent = sm90_tangent,
                                     .launch_tangent = launch_sm90_tangent};

}  // namespace fmha
