// Brings blocks of the bias through shared memory, so that no consumer waits for global memory.
#pragma once

#include "attention/softmax/score_fragment.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// It does nothing where the bias has no stages.
template <class Strip, int kHeldRows>
class BiasRing {
  static constexpr BiasFormat kFormat = Strip::kFeatures.bias;
  static constexpr bool kUsed = kFormat.stages > 0, kTransposed = Strip::kTransposed;
  static constexpr int kStages = greatest(kFormat.stages, 1), kColumns = Strip::kColumns;
  // Its rows are queries either way.
  using Tile = SharedTile<kUsed ? kFormat.dtype : DType::kFloat16, kTransposed ? kColumns : kHeldRows,
                          kTransposed ? kHeldRows : kColumns>;

 public:
  static constexpr int kBytes = kFormat.stages * sizeof(Tile);
  using Barriers = RingBarriers<kStages>;

  FMHA_DEVICE BiasRing(char* tiles, Barriers& barriers)
      : ring_(*reinterpret_cast<Tile (*)[kStages]>(tiles), barriers) {}

  // For the producer.
  FMHA_DEVICE void load(const TensorMap& map, int matrix, int tile, int block) {
    const int held = tile * kHeldRows, walked = block * kColumns;
    if constexpr (kUsed) ring_.load(map, matrix, kTransposed ? walked : held, 0, kTransposed ? held : walked);
  }

  // For a consumer's warp.
  FMHA_DEVICE typename Strip::StagedBias take(int warp) {
    typename Strip::StagedBias bias{};
    if constexpr (kUsed) {
      if constexpr (kTransposed) {
        ring_.wait().read_transposed(bias, warp * fragment::kWarpRows);
      } else {
        ring_.wait().read(bias, warp * fragment::kWarpRows);
      }
      ptx::fence_async_proxy_as_warp();
      ring_.release();
    }
    return bias;
  }

 private:
  Ring<Tile, kStages> ring_;
};

}  // namespace fmha
