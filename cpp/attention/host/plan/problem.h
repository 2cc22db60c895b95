// An attention call, as far as it affects the choice of kernels.
#pragma once

#include <string>

#include "attention/host/plan/mod_code.h"
#include "attention/params/backward.h"
#include "attention/params/forward.h"
#include "host/dispatch.h"
#include "host/size.h"

namespace fmha {

constexpr int kMaxHeadDim = 1 << 16;
constexpr int kMostShortQueries = 64, kMostShortRows = 128;
constexpr int kLongContext = 1024;  // From so many keys on, a tile list takes little time beside them.

// Of a bias or a dense mask. Each size is the problem's or 1, but the batches are zero if it is absent.
struct PairShape {
  i64 batches = 0, heads = 1, queries = 1, keys = 1;

  auto operator<=>(const PairShape&) const = default;
};

BiasFormat bias_format(const PairShape& shape, DType dtype);

// A bias whose gradient has a matrix for each head and each run of so many consecutive examples.
struct SharedBias {
  int index = 0, examples = 0;

  auto operator<=>(const SharedBias&) const = default;
};

// The sizes that an exported program may leave symbolic.
struct Lengths {
  Size batches, queries, keys, mask_batches;  // The batches are the results'.
  Size flat_examples;

  bool are_known() const {
    return batches.is_known() && queries.is_known() && keys.is_known() && flat_examples.is_known();
  }
};

// Each of the three calls chooses its family by itself.
enum class Direction { kForward, kBackward, kTangent };

// No size is zero: an empty problem needs no kernel.
struct AttentionProblem {
  DType dtype;
  i64 batches, queries, keys, query_heads, key_heads, head_dim, value_dim;
  i64 window_left, window_right;
  KvFormat kv;
  i64 flat_examples;  // So many of the batches share their queries' array, or zero if the batch is not flat.
  bool fused_qkv;     // Q, K and V are the heads of one array.
  bool causal, reproducible;
  bool full_precision;  // No TF32.
  bool eight_bit;       // The forward pass may multiply Q and K in int8.
  std::string forced;   // The family or the atom that `implementation` names.
  Features features;
  PairShape mask;
  ModCode mods;
  Misaligned misaligned;
  // The program fixed these when it was lowered, and a plan must keep to them.
  i64 scratch_bytes;
  int dkv_splits = 1;  // Above 1, dK and dV are that many float32 partial sums, which the caller adds.
  bool shares_bias_gradients = false;  // Some are wanted, and each of those is a sum over examples.
  SharedBias shared_bias = {};
  Direction direction = Direction::kForward;

  auto operator<=>(const AttentionProblem&) const = default;

  void allow(const BatchMap& map) {
    features.sharing.runs = greatest(features.sharing.runs, map.run_count());
  }
  i64 result_batches() const { return features.flat ? batches / flat_examples : batches; }
  Lengths lengths() const { return {result_batches(), queries, keys, mask.batches, flat_examples}; }
  int group() const { return int(query_heads / key_heads); }
  bool windowed() const {
    return features.traced_window || window_left < Band::kUnlimited || window_right < Band::kUnlimited;
  }
  // Its queries fit one tile, so that it is bound by reading K and V, as decoding is.
  bool is_short() const { return !features.flat && queries <= kMostShortQueries; }
  // A flat batch with a row for each example is most likely all decodes, and takes no longer if it is not.
  // With `reproducible`, the number of rows must not choose the kernel.
  bool only_decodes() const { return features.flat && queries <= flat_examples && !reproducible; }
  // With lengths, the arrays' number of keys is the batch's, and so must not choose the kernel.
  bool ignores_capacity() const { return reproducible && features.bounds; }
  // The backward and tangent kernels take none of these.
  bool is_forward_only() const {
    return kv.page_size || kv.is_8_bit() || kv.latent || features.flat || features.key_scale ||
           features.value_scale;
  }
  // No thread has the registers for a whole row of a result.
  bool is_wide() const { return head_dim > 256 || value_dim > 256; }
  i64 key_and_value_bytes() const {
    return head_dim * bytes_of(kv.key) + !kv.latent * value_dim * bytes_of(kv.value);
  }
  void require_scratch(i64 bytes) const;
  Band band() const;
  int typical_keys() const;                     // About how many a query sees, going by the band alone.
  bool may_stage_bias() const;                  // Whether TMA can copy the blocks of one.
  int most_keys_seen() const;                   // By all of an example's queries together.
  int packed_gqa_heads(int most) const;         // The most that divide a group.
  int short_packed_gqa_heads() const;           // For one tile that has all the queries.
  Features backward_features(Pass pass) const;  // A kernel is compiled only for what it uses.
};

// Both throw std::invalid_argument, with a message for the user. The first refuses what no device would take.
void check_supported(const AttentionProblem& problem);
Choice dispatch(const AttentionProblem& problem, const Device& device);

}  // namespace fmha
