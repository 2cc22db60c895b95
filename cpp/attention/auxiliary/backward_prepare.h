// The backward preprocess kernel: stores each query's LSE and delta, and may zero dQ's accumulator.
#pragma once

#include "attention/params/backward.h"
#include "attention/softmax/lse_delta.h"

namespace fmha {

// A block takes 32 queries of one head.
template <PrepareConfig kConfig>
class BackwardPrepare {
  static constexpr int kThreads = PrepareConfig::kThreads, kQueries = PrepareConfig::kQueries;
  static constexpr int kLanesPerQuery = kThreads / kQueries;
  using Value = Element<kConfig.dtype>;
  static constexpr int kRun = access_bytes(kConfig.value_dim * sizeof(Value)) / sizeof(Value);

 public:
  using Params = PrepareParams;

  static FMHA_DEVICE void run(const Params& params) {
    BackwardScratch scratch = params.scratch;
    if constexpr (!kConfig.addends) scratch.all_addends = nullptr;  // So that their code is left out.
    // Last first, so that what the next kernel starts with is still in L2.
    const u32 index = ptx::block_count() - 1 - ptx::block_index();
    const u32 heads = scratch.heads, blocks = scratch.padded_queries / kQueries;
    const int head = index % heads, first_query = index / heads % blocks * kQueries,
              batch = index / heads / blocks;
    const int query = first_query + ptx::thread_index() / kLanesPerQuery;
    const bool in_bounds = query < params.queries, leader = ptx::thread_index() % kLanesPerQuery == 0;
    const i64 row = Extents::dense(params.queries, scratch.heads).index(batch, query, head);
    const auto row_in = [&](const void* array, const BatchMap& batches) {
      const i64 own = params.output_extents.index(batches.of_operand<kConfig.sharing>(batch), query, head);
      return static_cast<const Value*>(array) + own * kConfig.value_dim;
    };

    const i64 thread = i64(ptx::block_index()) * kThreads + ptx::thread_index();
    if (thread < params.flag_count && params.key_flags[thread]) scratch.header->has_flagged_head = true;

    const float lse = in_bounds && leader ? load_operand(params.lse + row) : -ptx::infinity();
    float delta = in_bounds && leader && params.lse_gradient ? -load_operand(params.lse_gradient + row) : 0;
    if (in_bounds) {
      const float dot = partial_dot(row_in(params.output, params.output_batches),
                                    row_in(params.output_gradient, params.output_gradient_batches));
      delta += kConfig.dropout ? dot * params.kept_scale : dot;
    }
#pragma unroll
    for (int distance = 1; distance < kLanesPerQuery; distance *= 2)
      delta += ptx::shuffle_xor(delta, distance);

    if (leader) {
      store_lse(scratch, batch, head, query, lse,
                params.scales ? load_operand(params.scales + batch) : params.scale);
      store_delta(scratch, batch, head, query, lse == -ptx::infinity() ? 0 : delta);
    }
    clear(scratch.dq_accum_of(batch, head, kConfig.dq_accum_dims) + i64(first_query) * kConfig.dq_accum_dims);
  }

 private:
  static FMHA_DEVICE void load_floats(float* to, const Value* from) {
    const auto run = load_operand(reinterpret_cast<const Vector<Value, kRun>*>(from));
    read_floats<kConfig.dtype, kRun>(to, &run);
  }

  static FMHA_DEVICE float partial_dot(const Value* output, const Value* gradient) {
    float sum = 0;
#pragma unroll 4
    for (int first = 0; first < kConfig.value_dim; first += kLanesPerQuery * kRun) {
      const int column = first + ptx::thread_index() % kLanesPerQuery * kRun;
      if (kConfig.value_dim % (kLanesPerQuery * kRun) != 0 && column >= kConfig.value_dim) break;
      float x[kRun], y[kRun];
      load_floats(x, output + column);
      load_floats(y, gradient + column);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        // Delta must cancel against the passes' dP, so dO is rounded as they round it.
        if constexpr (kConfig.tf32) y[i] = ptx::from_bits(ptx::round_to_tf32(y[i]));
        sum += x[i] * y[i];
      }
    }
    return sum;
  }

  static FMHA_DEVICE void clear(float* dq_accum) {
#pragma unroll
    for (int first = 0; first < kQueries * kConfig.dq_accum_dims / 4; first += kThreads) {
      reinterpret_cast<Vector<float, 4>*>(dq_accum)[first + ptx::thread_index()] = {};
    }
  }
};

}  // namespace fmha
