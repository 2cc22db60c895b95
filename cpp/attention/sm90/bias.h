// Loads blocks of one bias by TMA, so that no consumer waits for global memory.
#pragma once

#include "attention/softmax/score_fragment.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// It does nothing where no bias has stages.
template <class Frag, int kStationaryRows>
class BiasPipeline {
  static constexpr BiasFeatures kBias = Frag::kFeatures.bias;
  static constexpr bool kUsed = kBias.stages > 0, kTransposed = Frag::kTransposed;
  static constexpr int kStages = greatest(kBias.stages, 1), kColumns = Frag::kColumns;
  // Its rows are queries, whichever side is stationary.
  using Tile = SharedTile<kBias.staged_dtype(), kTransposed ? kColumns : kStationaryRows,
                          kTransposed ? kStationaryRows : kColumns>;

 public:
  static constexpr int kBytes = kBias.stages * sizeof(Tile);
  using Barriers = PipelineBarriers<kStages>;

  FMHA_DEVICE BiasPipeline(char* tiles, Barriers& barriers)
      : pipeline_(*reinterpret_cast<Tile (*)[kStages]>(tiles), barriers) {}

  // For the warp that loads.
  static FMHA_DEVICE int matrix(const Extras& extras, int batch, int head) {
    constexpr int kStaged = kUsed ? kBias.stageable() : 0;
    return extras.biases[kStaged].layout.matrix<Frag::kFeatures>(batch, head);
  }
  FMHA_DEVICE void load(const TensorMap& map, int matrix, int tile, int block) {
    const int stationary = tile * kStationaryRows, streamed = block * kColumns;
    if constexpr (kUsed)
      pipeline_.load(map, matrix, kTransposed ? streamed : stationary, 0,
                     kTransposed ? stationary : streamed);
  }

  // For a consumer's warp.
  FMHA_DEVICE typename Frag::StagedBias take(int warp) {
    const auto bias = read(warp);
    if constexpr (kUsed) ptx::fence_async_proxy_as_warp(), pipeline_.release();
    return bias;
  }
  // The same, but it keeps the stage.
  FMHA_DEVICE typename Frag::StagedBias read(int warp) {
    typename Frag::StagedBias bias{};
    if constexpr (kUsed) {
      if constexpr (kTransposed) {
        pipeline_.wait().read_transposed(bias, warp * fragment::kWarpRows);
      } else {
        pipeline_.wait().read(bias, warp * fragment::kWarpRows);
      }
    }
    return bias;
  }

 private:
  Pipeline<Tile, kStages> pipeline_;
};

}  // namespace fmha
