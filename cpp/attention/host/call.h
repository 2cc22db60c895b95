// From the arrays and attributes of an attention call to its problem, and to what its kernels are told.
#pragma once

#include "attention/host/layout.h"
#include "attention/host/operands.h"
#include "attention/host/plan/schedule.h"
#include "attention/params/forward.h"
#include "attention/params/int8_scores.h"
#include "attention/params/split_kv.h"
#include "attention/params/tangent.h"

namespace fmha {

// The queries' side, Q with O or dO, or the keys' side, K with V.
struct Side {
  const Array &qk, &vdo;
  SideBatches batches;
  bool ragged;  // TMA stops at each batch's own length; see MapRows.

  SideExtents extents() const { return {qk.extents(), vdo.extents()}; }
  TensorMap qk_map(int box_rows, int box_heads = 1) const { return tensor_map(qk, box_rows, box_heads); }
  TensorMap vdo_map(int box_rows) const { return tensor_map(vdo, box_rows, 1); }

 private:
  TensorMap tensor_map(const Array& array, int box_rows, int box_heads) const;
};

// The first result has the call's batch dims, but for a flat batch's last. The call's operands become the
// views that HeadLayout gives.
class AttentionCall {
 public:
  explicit AttentionCall(Call& call);

  const AttentionAttributes attributes;
  const HeadLayout layout;
  const runtime::Stream stream;
  AttentionProblem problem;

  const Array& operator[](OperandName<kAttentionOperands> name) const { return call_.operands[name.row]; }
  const Array& table(int index) const { return (&(*this)["table0"])[index]; }
  const Array& bias(int index) const { return index ? (&(*this)["bias1"])[index - 1] : (*this)["bias"]; }

  BatchMap batches_of(const Array& array, int own_dims = 3) const;
  PairShape pair_shape(const Array& array) const;
  PairLayout layout_of(const Array& array) const;
  Side query_side(const Array& vdo, bool ragged) const;
  Side key_side() const;
  TensorMap bias_map(int box_queries) const;

  Lengths lengths() const;
  Extras extras() const;

  // Launches the kernels that build a kernel's block mask, if it has one, and adds it to `extras`. `needed`
  // is as in BlockMaskParams, and so is `tile_counter`.
  Extras with_block_mask(Extras extras, const ScheduledKernel& kernel, const Band& band, char* memory,
                         const u32* needed, u32* tile_counter = nullptr) const;
  // It also builds the block mask and zeroes the tile counter, both in `scratch`.
  ForwardJob forward_job(const ScheduledKernel& scheduled, const Side& queries, float* lse,
                         const Extras& extras, char* scratch) const;

 private:
  Features features() const;

  const Call& call_;
  std::vector<i64> batch_;
};

// What a family's launch function gets.
struct ForwardLaunch {
  const AttentionCall& call;
  const ScheduledKernel& scheduled;
  Side queries, keys;
  ForwardJob job;
  KvArrays kv;
  SplitKv split;
  void* unscaled_output;
  Int8Params int8;  // Its codes are null unless they take the place of Q and K.
};

struct TangentLaunch {
  const AttentionCall& call;
  const ScheduledKernel& scheduled;
  Side queries, keys, d_queries, d_keys;  // The output's tangent is on the queries' side.
  TangentJob job;
};

struct ScoreChunk {
  void* memory;
  int most_keys;
  Span blocks;  // Of kMostBackwardRows keys.
};

struct BackwardLaunch {
  const AttentionCall& call;
  const ScheduledKernel& scheduled;
  Pass pass;
  const Side &stationary, &streamed;
  BackwardJob job;
  ScoreChunk chunk;
};

}  // namespace fmha
