// Stores a warp's 16 rows of the dense GEMM's result through shared memory and TMA.
#pragma once

#include "gemm/epilogue/dense.h"
#include "tile/epilogue_staging.h"
#include "tile/staged.h"

namespace fmha {

template <DenseConfig kConfig, class Epilogue>
class DenseStaging {
  static constexpr DType kResult = kConfig.epilogue.result_dtype;
  static constexpr int kColumns = kConfig.kStagingBytes / fragment::kWarpRows / bytes_of(kResult);

  SharedTile<kResult, fragment::kWarpRows, kColumns> tile_;

 public:
  // The map's box is 16 rows of one slab.
  template <int kAllColumns, class Accum>
  FMHA_DEVICE void store(const DenseJob& job, const TensorMap& map, int batch, int first_row,
                         int first_column, const Accumulator<kAllColumns, Accum>& acc) {
    using Pair = typename Epilogue::Pair;
    constexpr int kCount = least(kColumns, kAllColumns);
    const typename Epilogue::Row rows[] = {{job, batch, first_row + Epilogue::row_of(0)},
                                           {job, batch, first_row + Epilogue::row_of(1)}};
    // With a zero that the compiler cannot see, or it keeps each address in a register through the main loop.
    const StagedTile<kResult, fragment::kWarpRows> staged{tile_.bytes, 0, ptx::uniform(0)};
#pragma unroll
    for (int first = 0; first < kAllColumns; first += kCount) {
      Pair pairs[kCount / 4];
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i)
        pairs[i] = Epilogue::finished_pair(rows[i % 2], first_column, acc, i % 2, first / 8 + i / 2);
      store_through_staging(
          [&] {
#pragma unroll
            for (int i = 0; i < kCount / 4; ++i) {
              const auto to = staged.from(0, i / 4 * 16);
              *reinterpret_cast<Pair*>(to.cell(Epilogue::row_of(i % 2), Epilogue::column_of(i / 2 % 2))) =
                  pairs[i];
            }
          },
          [&] { tile_.template store<kCount>(map, {batch, first_row, 0, first_column + first}); });
    }
  }
};

}  // namespace fmha
