// The table of attention's kernel families. A family is a folder, whose host code defines its row.
#pragma once

#include <algorithm>
#include <optional>

#include "attention/host/plan/problem.h"

namespace fmha {

// No backward pass has a larger stationary tile or streamed block.
constexpr int kMostBackwardRows = 128;

// Python omits the key center for such a problem, so it must get the short pass.
inline bool is_always_short(const AttentionProblem& problem) {
  return bytes_of(problem.dtype) == 2 &&
         std::max({problem.queries, problem.keys, problem.head_dim, problem.value_dim}) <= kAlwaysShort;
}

// A family's kernel for a problem. It keeps a tile of one side stationary, and streams blocks of the other.
struct TiledKernel {
  KernelClass kernel;
  int stationary_rows, block_rows;  // The first counts queries, however many GQA heads are packed.
  int slices;                       // Thread blocks for each tile, or zero for a persistent kernel.
  int threads, shared_bytes;
  DqAccumLayout dq_accum = {};  // Of a backward pass that accumulates dQ.
  bool takes_addends = false;
  int resident = 1;  // As in Placement.
  bool takes_several_examples = false;
  bool may_persist = false;  // It has slices, but its thread blocks go round-robin through any that are left.
  int scheduled_slices = 1;  // Of a persistent kernel, whose schedule has a tile for each.
  int packed_gqa_heads = 1;
  bool waits_for_list = false;  // By itself, so that it can work until the tile list is built.
};

// Where a forward kernel's tiles come from.
enum class Tiles { kScheduled, kSplitByBlocks /* as SplitKv says */, kListed };

struct ForwardLaunch;
struct BackwardLaunch;
struct TangentLaunch;
struct Tangents;

struct AttentionFamily {
  const Family* family;
  Start start = Start::kAfterPrevious;  // Of its kernels.
  bool decodes;    // It packs GQA heads and splits KV for a short problem, with no tile list.
  bool orders_dq;  // Its tiles start in order, so they can add to dQ in order, as `reproducible` needs.
  bool streams_both_sides =
      false;  // It has the passes that store and load scores, and that sum a bias's gradient.
  bool lists_latent_tiles = false;  // It has a kernel for latent caches, which takes only listed tiles.
  bool has_int8_scores = false;
  Verdict (*verdict)(const AttentionProblem&);  // Null for the warp family.
  TiledKernel (*forward)(const AttentionProblem&, const Choice&, Tiles);
  // Empty if the pass does not fit the registers or the shared memory.
  std::optional<TiledKernel> (*backward)(const AttentionProblem&, const Choice&, Pass);
  void (*launch_forward)(const ForwardLaunch&);
  void (*launch_backward)(const BackwardLaunch&);
  // Empty if it does not fit. The warp family then takes the call.
  std::optional<TiledKernel> (*tangent)(const AttentionProblem&, const Choice&, const Tangents&);
  void (*launch_tangent)(const TangentLaunch&);
  // The short pass, if the family has one. A thread block has all the queries and keys of a key head, finds
  // delta itself, and gives all three gradients. It is launched as a pass for dQ is, and told where dK goes.
  std::optional<TiledKernel> (*short_backward)(const AttentionProblem&, const Choice&) = nullptr;
  void (*launch_short_backward)(const BackwardLaunch&, void* key_gradient, Extents) = nullptr;

  bool may_take(const AttentionProblem& problem) const { return !verdict || verdict(problem).takes; }
};

extern const AttentionFamily kSm90Attention, kWarpAttention;
inline constexpr const AttentionFamily* kAttentionFamilies[] = {&kSm90Attention, &kWarpAttention};

inline const AttentionFamily& family_of(const Choice& choice) {
  return **std::ranges::find(kAttentionFamilies, choice.family, &AttentionFamily::family);
}

}  // namespace fmha
