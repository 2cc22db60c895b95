#include "attention/host/plan/backward/scratch.h"

namespace fmha {
namespace {

constexpr int kFewestChunkKeys = 1024;

// With few heads, a longer chunk gives the pass for dK and dV enough thread blocks, and takes little memory.
int most_chunk_keys(const AttentionProblem& problem, Size batches) {
  const i64 heads = (batches.is_known() ? batches.value : 1) * problem.query_heads;
  return greatest(round_up(4 * kFewestChunkKeys / heads, kMostBackwardRows), kFewestChunkKeys);
}

}  // namespace

bool may_accumulate_dq(const AttentionProblem& problem, const Lengths& lengths) {
  return !(problem.reproducible && problem.features.has_block_mask()) && lengths.queries.may_exceed(256) &&
         lengths.keys.may_exceed(256) && problem.dtype != DType::kFloat32 && !problem.is_wide();
}

bool may_store_scores(AttentionProblem problem, const Lengths& lengths) {
  if (!lengths.queries.is_known()) problem.queries = kMaxLength;
  return problem.is_wide() && std::ranges::any_of(kAttentionFamilies, [&](const AttentionFamily* family) {
           return family->streams_both_sides && family->verdict(problem).takes &&
                  (problem.forced.empty() || problem.forced == family->family->name);
         });
}

Size most_padded_queries(Size queries) {
  return round_up(round_up(queries, 16) + (kMostBackwardRows - 16), PrepareConfig::kQueries);
}

// Few key tiles with long main loops (MQA, or few keys and many queries) would leave most of the GPU idle, so
// several blocks then share a tile's queries.
int choose_dkv_splits(const AttentionProblem& problem) {
  if (is_always_short(problem)) return 1;
  constexpr i64 kEnoughBlocks = 256, kFewestQueriesInSplit = 1024;
  const i64 slices = ceil_div(std::max(problem.head_dim, problem.value_dim), 256);
  const i64 blocks = problem.batches * problem.key_heads * ceil_div(problem.keys, kMostBackwardRows) * slices;
  const i64 wanted = (kEnoughBlocks + blocks - 1) / blocks;
  return int(std::clamp<i64>(problem.queries * problem.group() / kFewestQueriesInSplit, 1, wanted));
}

BackwardLayout backward_layout(const AttentionProblem& problem, const Lengths& lengths, bool full) {
  const bool accumulates = may_accumulate_dq(problem, lengths);
  const bool stores_scores = full && may_store_scores(problem, lengths);
  full &= accumulates;
  const Size rows = lengths.batches * problem.query_heads * most_padded_queries(lengths.queries);
  const Size semaphores = problem.reproducible || full ? rows / BackwardScratch::kQueriesPerSemaphore : 0;
  int dims = accumulates ? round_up(problem.head_dim, swizzle::kSlabColumns) : 0;
  BackwardLayout at;
  if (stores_scores) {
    at.chunk_keys =
        least(round_up(lengths.keys, kMostBackwardRows), Size(most_chunk_keys(problem, lengths.batches)));
    // A shard of several pieces may have shorter chunks than one piece, and so need dQ's sum too. That has up
    // to three slices, each rounded up to 32 columns.
    if (lengths.keys.may_exceed(kFewestChunkKeys)) dims = round_up(problem.head_dim, 32) + 64;
  }
  at.lse_delta = sizeof(BackwardScratch::Header) + round_up(semaphores * sizeof(u32), 256);
  at.addends = at.lse_delta + rows * lse_delta::kBytesPerQuery;
  at.dq_accum = at.addends + rows * (full * sizeof(lse_delta::Addends));
  at.scores = at.dq_accum + rows * (dims * sizeof(float));
  at.block_mask = at.scores + (stores_scores ? rows * at.chunk_keys * (2 * bytes_of(problem.dtype)) : 0);
  at.bytes = at.block_mask + block_mask_bytes(problem, lengths);
  return at;
}

bool has_full_scratch(const AttentionProblem& problem) {
  return problem.scratch_bytes >= backward_layout(problem, problem.lengths()).bytes.value;
}

}  // namespace fmha
