// An attention call, as far as it affects the choice of kernels.
#pragma once

#include <string>

#include "attention/host/plan/mod_code.h"
#include "attention/params/extras.h"
#include "host/dispatch.h"

namespace fmha {

constexpr int kMaxHeadDim = 1 << 16;
constexpr int kMostShortQueries = 64, kMostShortRows = 128;

// Of a bias or a dense mask. Each size is the problem's or 1, but for the batches, which are zero if it is
// absent.
struct PairShape {
  i64 batches = 0, heads = 1, queries = 1, keys = 1;

  auto operator<=>(const PairShape&) const = default;

  i64 size() const { return batches * heads * queries * keys; }
};

struct ExtraShapes {
  i64 window_left = Band::kUnlimited, window_right = Band::kUnlimited;
  bool bounds = false, segments = false, softcap = false, alibi = false, sinks = false, dropout = false;
  PairShape mask, bias;
  DType bias_dtype = DType::kFloat32;
  bool bias_gradient = false;
  i64 page_size = 0;  // Zero where each batch's keys lie together.
  ModCode mods = {};
  bool traced_scale = false, centers_keys = false, scale_gradient = false, key_flags = false;

  auto operator<=>(const ExtraShapes&) const = default;
};

// No size is zero: an empty problem needs no kernel.
struct AttentionProblem {
  DType dtype;
  i64 batches, queries, keys, query_heads, key_heads, head_dim, value_dim;
  bool causal, reproducible;
  bool full_precision;  // As in Needs.
  std::string forced;
  ExtraShapes extras;
  bool shares_operands = false;  // This and the next are a Sharing.
  int batch_runs = 0;
  // What a program fixed when it was lowered, or zero to leave the choice to the planner.
  int splits = 0;  // As in BackwardBuffers.
  i64 forward_scratch_bytes = 0;
  Misaligned misaligned = Misaligned::kNone;

  auto operator<=>(const AttentionProblem&) const = default;

  void allow(const BatchMap& map) { batch_runs = greatest(batch_runs, map.run_count()); }
  int group() const { return int(query_heads / key_heads); }
  bool windowed() const {
    return extras.window_left < Band::kUnlimited || extras.window_right < Band::kUnlimited;
  }
  // Its queries fit one tile of the warp family, whose time is that of reading the keys and values.
  bool is_short() const { return queries <= kMostShortQueries; }
  Band band() const;
  BiasFormat bias_format() const;
  bool may_stage_bias() const;  // Whether TMA can copy its blocks.
  // A kernel is compiled only for what it uses.
  Features features() const;
  Features forward_features() const;
  int packed_gqa_heads() const;  // As in Features, for the warp family's forward kernel.
  Features backward_features(Pass pass) const;
  i64 key_and_value_bytes() const { return (head_dim + value_dim) * bytes_of(dtype); }
};

// Both throw std::invalid_argument, with a message for the user. The first refuses what no device would take.
void check_supported(const AttentionProblem& problem);
Choice dispatch(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
