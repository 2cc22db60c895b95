// Computes one backward step's partial dQ, and adds it atomically to the float32 accumulator in global
// memory.
#pragma once

#include "attention/softmax/key_center.h"
#include "attention/warp/config.h"
#include "tile/warp_mma.h"

namespace fmha {

// dQ sums over all the warps' keys, so dS goes through shared memory. To suit the accumulator's layout, it is
// computed transposed: dQ^T = K^T @ dS^T.
template <WarpBackwardConfig kConfig>
class WarpDqAccumulator {
  static constexpr WarpTiling kTiling = kConfig.tiling;
  static constexpr int kTiles = kTiling.row_tiles, kBlockRows = kTiling.block_rows,
                       kWarpRows = kTiling.warp_rows();
  using Tile = StagedTile<kTiling.dtype, kTiling.stationary_rows()>;
  using Center = KeyCenter<kTiling.dtype, kConfig.qk.dim>;

 public:
  FMHA_DEVICE WarpDqAccumulator(char* memory, int warp) : dS_{memory}, warp_(warp) {}

  FMHA_DEVICE void store_dS(const FragmentA<kTiling.dtype, kBlockRows> (&dS)[kTiles]) const {
    const Tile own_rows = dS_.from(warp_ * kWarpRows, 0).rebased();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      store_fragment(own_rows.from(tile * fragment::kWarpRows, 0), dS[tile]);
  }

  // All warps call this, after `store_dS`. They must meet at another barrier before they write again.
  FMHA_DEVICE void add_to(const BackwardScratch& scratch, int batch, int head, int block, Tile keys,
                          Center center) const {
    constexpr DqAccumLayout kLayout = kConfig.dq_accum();
    constexpr int kDims = WarpBackwardConfig::kDqPieceDims, kQueries = kLayout.chunk_queries;
    constexpr int kChunks = kBlockRows / kQueries, kPieces = kChunks * ceil_div(kConfig.qk.dim, kDims);
    ptx::sync_block();
#pragma unroll 1
    for (u32 piece = warp_; piece < kPieces; piece += kTiling.warps) {
      const int chunk = piece % kChunks, first_dim = piece / kChunks * kDims;
      // The last piece may read unwritten columns of K's last slab; nothing reads the sums that they give.
      Accumulator<kQueries> acc_dQ[kDims / fragment::kWarpRows] = {};
      mma(acc_dQ, keys.from(0, first_dim).rebased(), center, first_dim,
          dS_.from(0, chunk * kQueries).rebased());

      float* dq_accum = scratch.dq_accum_of(batch, head, kLayout.dims) +
                        kLayout.offset(block * kChunks + chunk, 0, first_dim);
#pragma unroll
      for (int tile = 0; tile < kDims / fragment::kWarpRows; ++tile) {
#pragma unroll
        for (int i = 0; i < kQueries / 2; i += kLayout.run) {
          float* to = dq_accum + kLayout.offset(0, i / 4 * 8, tile * fragment::kWarpRows) +
                      kLayout.position(ptx::lane(), i % 4);
          ptx::atomic_add<kLayout.run>(to, acc_dQ[tile].x + i);
        }
      }
      if constexpr (kPieces <= kTiling.warps) break;
    }
  }

 private:
  // Shared memory has no room for a centered copy of the keys, so they are centered as they are read.
  template <int kDimTiles, int kQueries>
  static FMHA_DEVICE void mma(Accumulator<kQueries> (&acc_dQ)[kDimTiles], Tile keys, Center center,
                              int first_dim, Tile dS) {
    using Mma = MmaAtom<kTiling.atom, kTiling.dtype>;
    constexpr bool kCenters = kConfig.features.centers_keys;
    u32 offsets[2 * kDimTiles];
#pragma unroll
    for (int i = 0; i < 2 * kDimTiles * kCenters; ++i)
      offsets[i] = center.offsets_at(first_dim + 8 * i + fragment::row(ptx::lane(), 0));
    const auto load_a = [&](int tile, int k) {
      auto pairs = Mma::load_a(keys.from(k, tile * fragment::kWarpRows).transposed());
#pragma unroll
      for (int i = 0; i < 4 * kCenters; ++i)
        pairs.x[i] = center.centered_halves(pairs.x[i], offsets[2 * tile + i % 2]);
      return pairs;
    };
    warp_mma_of<Mma, kTiling.stationary_rows(), kTiling.stationary_rows()>(acc_dQ, load_a, dS);
  }

  Tile dS_;
  int warp_;
};

}  // namespace fmha
