// A copy of the K tile minus the keys' center, for dQ = dS @ K. S needs the keys as they are.
#pragma once

#include "attention/softmax/key_center.h"
#include "tile/shared.h"

namespace fmha {

// It holds the center, in shared memory. Each consumer warp copies its own 16 keys, and each lane keeps to
// one run of 8 columns.
template <DType kType, int kRows, int kDim>
class CenteredKeys {
  static constexpr int kRowLanes = swizzle::slabs(kDim) * 8, kRowsAtOnce = kWarpSize / kRowLanes;
  using Tile = SharedTile<kType, kRows, kDim>;
  using Center = KeyCenter<kType, kDim>;
  using Run = Vector<u32, 4>;

 public:
  static constexpr int kCenterBytes = kDim * 2;

  // For the producer.
  FMHA_DEVICE void load(Center center, ptx::Mbarrier& full) {
    ptx::tma_load_bytes(center_, center.values(), kCenterBytes, full);
  }

  FMHA_DEVICE void write(Tile& to, const Tile& keys, int warp) const {
    constexpr int kInFlight = 4;
    const Run center = center_[least(column(), kDim - 8) / 8];  // Columns past the head's are never stored.
#pragma unroll
    for (int first = 0; first < fragment::kWarpRows; first += kInFlight * kRowsAtOnce) {
      const auto at = [&](int i) {
        return warp * fragment::kWarpRows * swizzle::kRowBytes +
               swizzle::offset(kRows, first + i * kRowsAtOnce + ptx::lane() / kRowLanes, column());
      };
      Run runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) runs[i] = *reinterpret_cast<const Run*>(keys.bytes + at(i));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          runs[i].x[j] = Center::centered_halves(runs[i].x[j], Center::offsets_of(center.x[j]));
        *reinterpret_cast<Run*>(to.bytes + at(i)) = runs[i];
      }
    }
    ptx::fence_async_proxy_as_warp();
  }

 private:
  static FMHA_DEVICE int column() { return ptx::lane() % kRowLanes * 8; }

  Run center_[kDim / 8];
};

}  // namespace fmha
