// The backward postprocess kernel: scales, rounds and transposes dQ's float32 accumulator into dQ.
#pragma once

#include "attention/params/backward.h"
#include "base/swizzle.h"
#include "tile/store.h"

namespace fmha {

// A warp takes 16 queries and one slab of one head.
template <FinishConfig kConfig>
struct BackwardFinish {
  using Params = FinishParams;

  static FMHA_DEVICE void run(const Params& params) {
    constexpr DqAccumLayout kLayout = kConfig.layout;
    constexpr int kRows = fragment::kWarpRows, kDims = swizzle::kSlabColumns;
    constexpr u32 kSlabs = kLayout.dims / kDims, kWarps = FinishConfig::kThreads / kWarpSize;
    // Beside the last pass it follows that one's order of heads. After it, it starts with what is still in
    // L2.
    const u32 last = ptx::block_count() - 1,
              block = kLayout.counts_tiles ? ptx::block_index() : last - ptx::block_index();
    const u32 index = block * kWarps + ptx::warp_index();
    const u32 heads = params.scratch.heads, blocks = ceil_div(params.queries, kRows), rest = index / kSlabs;
    const int query = rest % blocks * kRows, head = rest / blocks % heads, batch = rest / blocks / heads;
    const int first_dim = index % kSlabs * kDims, chunk = floor_div(query, kLayout.chunk_queries);
    if (batch >= params.batches) return;
    if constexpr (kLayout.counts_tiles) {
      ptx::let_next_kernel_start();
      // What follows waits only for this kernel, which must therefore end after the last pass.
      if (block == last) ptx::wait_for_previous_kernel();
      ptx::wait_for_count(params.scratch.finished_tiles_of(batch, head - head % u32(params.group)),
                          params.tiles * DqAccumLayout::kWriters);
    }

    const float* dq_accum = params.scratch.dq_accum_of(batch, head, kLayout.dims);
    float runs[kDims / 16][2][4];
#pragma unroll
    for (int i = 0; i < kDims / 8; ++i) {
      const i64 offset =
          kLayout.offset(chunk, query - chunk * kLayout.chunk_queries + i % 2 * 8, first_dim + i / 2 * 16);

#pragma unroll
      for (int j = 0; j < 4; j += kLayout.run) {
        read_floats<DType::kFloat32, kLayout.run>(runs[i / 2][i % 2] + j,
                                                  dq_accum + offset + kLayout.position(ptx::lane(), j));
      }
    }

    const bool untouched = kLayout.has_semaphores &&
                           !params.scratch.semaphores_of(batch, head)[kLayout.piece(chunk, index % kSlabs)];

    const float scale = params.scales ? params.scale * load_operand(params.scales + batch) : params.scale;
    const GlobalRows<u16, kConfig.head_dim> rows(params.query_gradient, params.extents, batch, query, head);
    store_pairs<kDims>(rows, first_dim, [&](int i) {
      // Register i is for the (i / 2)th 8 dims and the (i % 2)th 8 queries.
      const float* pair = runs[i / 4][i % 2] + i / 2 % 2 * 2;
      return ptx::transpose_8x8(untouched ? 0 : ptx::pack<kConfig.dtype>(pair[0] * scale, pair[1] * scale));
    });
  }
};

}  // namespace fmha
