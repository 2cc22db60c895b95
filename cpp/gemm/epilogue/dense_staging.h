// Stores a warp's 16 rows of the dense GEMM's result through shared memory and TMA, a chunk at a time.
#pragma once

#include "gemm/epilogue/dense.h"
#include "tile/epilogue_staging.h"
#include "tile/staged.h"

namespace fmha {

// All blocks end their tiles together, and L2 cannot take the results that fast. So a tile's last kHeld
// chunks can stay in registers, for `send_held` to store during the next tile's main loop.
template <DenseConfig kConfig, class Epilogue, int kHeld>
class DenseStaging {
  static constexpr DType kResult = kConfig.epilogue.result_dtype;
  static constexpr int kColumns =
      least(kConfig.kStagingBytes / fragment::kWarpRows / bytes_of(kResult), kConfig.b.mn);
  static constexpr int kPairs = kColumns / 4, kAtOnce = kConfig.b.mn / kColumns - kHeld;

  using Pair = typename Epilogue::Pair;
  using Tile = SharedTile<kResult, fragment::kWarpRows, kColumns>;

 public:
  // The map's box is 16 rows of one slab.
  FMHA_DEVICE DenseStaging(char* buffer, const TensorMap& map)
      : tile_(*reinterpret_cast<Tile*>(buffer)), map_(map) {}

  FMHA_DEVICE void store(const DenseJob& job, int batch, int first_row, int first_column, const auto& acc) {
    corner_ = {batch, first_row, 0, first_column};
    const typename Epilogue::Row rows[] = {{job, batch, first_row + Epilogue::row_of(0)},
                                           {job, batch, first_row + Epilogue::row_of(1)}};
#pragma unroll
    for (int chunk = 0; chunk < kAtOnce + kHeld; ++chunk) {
      Pair(&pairs)[kPairs] = chunks_[greatest(chunk - kAtOnce, 0)];
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs[i] = Epilogue::finished_pair(rows[i % 2], first_column, acc, i % 2, (chunk * kPairs + i) / 2);
      if (chunk < kAtOnce) send(pairs, chunk);
    }
  }

  // Stores each held chunk i for which `is_due(i)`. That must hold once between two tiles, and after the
  // last.
  FMHA_DEVICE void send_held(auto is_due) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (corner_.batch >= 0 && is_due(i)) send(chunks_[i], kAtOnce + i);
    }
  }

 private:
  FMHA_DEVICE void send(const Pair (&pairs)[kPairs], int chunk) {
    // With a zero that the compiler cannot see, or it keeps each address in a register through the main loop.
    const StagedTile<kResult, fragment::kWarpRows> staged{tile_.bytes, 0, ptx::uniform(0)};
    store_through_staging(
        [&] {
#pragma unroll
          for (int i = 0; i < kPairs; ++i) {
            char* cell =
                staged.from(0, i / 4 * 16).cell(Epilogue::row_of(i % 2), Epilogue::column_of(i / 2 % 2));
            *reinterpret_cast<Pair*>(cell) = pairs[i];
          }
        },
        [&] {
          tile_.template store<kColumns>(map_,
                                         {corner_.batch, corner_.row, 0, corner_.column + chunk * kColumns});
        });
  }

  Tile& tile_;
  const TensorMap& map_;
  ptx::BoxOrigin corner_ = {-1};  // Of the last tile, if there was one.
  Pair chunks_[greatest(kHeld, 1)][kPairs];
};

}  // namespace fmha
