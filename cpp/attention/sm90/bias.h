// Loads blocks of the bias by TMA, so that no consumer waits for global memory.
#pragma once

#include "attention/softmax/score_fragment.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// It does nothing where the bias has no stages.
template <class Frag, int kStationaryRows>
class BiasPipeline {
  static constexpr BiasFormat kFormat = Frag::kFeatures.bias;
  static constexpr bool kUsed = kFormat.stages > 0, kTransposed = Frag::kTransposed;
  static constexpr int kStages = greatest(kFormat.stages, 1), kColumns = Frag::kColumns;
  // Its rows are queries, whichever side is stationary.
  using Tile = SharedTile<kUsed ? kFormat.dtype : DType::kFloat16, kTransposed ? kColumns : kStationaryRows,
                          kTransposed ? kStationaryRows : kColumns>;

 public:
  static constexpr int kBytes = kFormat.stages * sizeof(Tile);
  using Barriers = PipelineBarriers<kStages>;

  FMHA_DEVICE BiasPipeline(char* tiles, Barriers& barriers)
      : pipeline_(*reinterpret_cast<Tile (*)[kStages]>(tiles), barriers) {}

  // For the producer.
  static FMHA_DEVICE int matrix(const Extras& extras, int batch, int head) {
    return extras.bias_layout.matrix<Frag::kFeatures>(batch, head);
  }
  FMHA_DEVICE void load(const TensorMap& map, int matrix, int tile, int block) {
    const int stationary = tile * kStationaryRows, streamed = block * kColumns;
    if constexpr (kUsed)
      pipeline_.load(map, matrix, kTransposed ? streamed : stationary, 0,
                     kTransposed ? stationary : streamed);
  }

  // For a consumer's warp.
  FMHA_DEVICE typename Frag::StagedBias take(int warp) {
    typename Frag::StagedBias bias{};
    if constexpr (kUsed) {
      if constexpr (kTransposed) {
        pipeline_.wait().read_transposed(bias, warp * fragment::kWarpRows);
      } else {
        pipeline_.wait().read(bias, warp * fragment::kWarpRows);
      }
      ptx::fence_async_proxy_as_warp();
      pipeline_.release();
    }
    return bias;
  }

 private:
  Pipeline<Tile, kStages> pipeline_;
};

}  // namespace fmha
