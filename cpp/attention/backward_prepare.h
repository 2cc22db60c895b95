// The kernel before the backward passes: fills the statistics, and clears the counters and the query sums.
#pragma once

#include "core/backward.h"
#include "tile/store.h"

namespace fmha {

// A block takes 32 queries of one head.
template <PrepareConfig kConfig>
class BackwardPrepare {
  static constexpr int kThreads = PrepareConfig::kThreads, kQueries = PrepareConfig::kQueries;
  static constexpr int kLanesPerQuery = kThreads / kQueries;
  using Run = ptx::Vector<u32, 4>;
  static constexpr int kRunValues = sizeof(Run) / sizeof(u16);

 public:
  using Params = PrepareParams;

  static FMHA_DEVICE void run(const Params& params) {
    const BackwardScratch& scratch = params.scratch;
    // Last first, so that what the next kernel starts with is still in L2.
    const u32 index = ptx::block_count() - 1 - ptx::block_index();
    const u32 heads = scratch.heads, blocks = scratch.padded_queries / kQueries;
    const int head = index % heads, first_query = index / heads % blocks * kQueries,
              batch = index / heads / blocks;
    const int query = first_query + ptx::thread_index() / kLanesPerQuery;
    const bool real = query < params.queries, leader = ptx::thread_index() % kLanesPerQuery == 0;
    const i64 row = Extents{params.queries, scratch.heads}.index(batch, query, head);

    const float log_sum_exp = real && leader ? params.residual[row] : -ptx::infinity();
    float delta = real && leader && params.residual_gradient ? -params.residual_gradient[row] : 0;
    if (real)
      delta += partial_dot(params.output + row * kConfig.value_dim,
                           params.output_gradient + row * kConfig.value_dim);
#pragma unroll
    for (int distance = 1; distance < kLanesPerQuery; distance *= 2) delta += ptx::exchange(delta, distance);

    if (leader) {
      // For padding and for a query that saw no key, +inf makes every weight zero.
      const bool blind = log_sum_exp == -ptx::infinity();
      float* of_head = scratch.statistics_of(batch, head);
      of_head[statistics::offset(statistics::kLogSumExp, query)] =
          blind ? ptx::infinity() : log_sum_exp * kLog2E;
      of_head[statistics::offset(statistics::kDelta, query)] = blind ? 0 : delta;
    }
    clear(scratch.query_sums_of(batch, head, kConfig.sum_dims) + i64(first_query) * kConfig.sum_dims);
    if (index == 0 && ptx::thread_index() < BackwardScratch::kCounters)
      scratch.counters[ptx::thread_index()] = 0;
  }

 private:
  static FMHA_DEVICE float partial_dot(const u16* a, const u16* b) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kConfig.value_dim; first += kLanesPerQuery * kRunValues) {
      const int column = first + ptx::thread_index() % kLanesPerQuery * kRunValues;
      if (first + kLanesPerQuery * kRunValues > kConfig.value_dim && column >= kConfig.value_dim) break;
      const Run x = *reinterpret_cast<const Run*>(a + column), y = *reinterpret_cast<const Run*>(b + column);
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) {
        sum += ptx::unpack<kConfig.dtype>(x.x[i / 2], i % 2) * ptx::unpack<kConfig.dtype>(y.x[i / 2], i % 2);
      }
    }
    return sum;
  }

  static FMHA_DEVICE void clear(float* sums) {
#pragma unroll
    for (int first = 0; first < kQueries * kConfig.sum_dims / 4; first += kThreads) {
      reinterpret_cast<ptx::Vector<float, 4>*>(sums)[first + ptx::thread_index()] = {};
    }
  }
};

}  // namespace fmha
