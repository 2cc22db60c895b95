// A copy of the K tile minus the keys' center, for dQ = dS @ K. S needs the keys as they are.
#pragma once

#include "attention/softmax/key_center.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace fmha {

// kWriters helper warps make the copy while the consumers store one tile's gradients and start on the next.
template <class Tile, DType kType, int kRows, int kDim, int kWriters>
class CenteredKeys {
  // A writer has very few registers, so each lane keeps to one run of 4 columns.
  static constexpr int kRowLanes = swizzle::slabs(kDim) * 16, kRowsAtOnce = kWarpSize / kRowLanes;
  using Run = Vector<u32, 2>;

 public:
  struct Barriers {
    ptx::Mbarrier full, empty;

    FMHA_DEVICE void init(int consumer_warps) { full.init(kWriters), empty.init(consumer_warps); }
  };

  FMHA_DEVICE CenteredKeys(Tile& tile, Barriers& barriers) : tile_(tile), barriers_(barriers) {}

  // For the writers, which count among the consumers of `keys`.
  FMHA_DEVICE void write(int writer, Pipeline<Tile, 1>& keys, KeyCenter<kType, kDim> center) {
    const int column = ptx::lane() % kRowLanes * 4;
    const Run offsets = center.offsets_from(column);
    const char* from = keys.wait().bytes;
    barriers_.empty.wait(keys.phase() ^ 1);
#pragma unroll 1
    for (int first = writer * kRowsAtOnce; first < kRows / 2; first += kWriters * kRowsAtOnce) {
      // Two rows at once hide the loads' latency.
      const int own = swizzle::offset(kRows, first + ptx::lane() / kRowLanes, column);
      const int at[] = {own, own + kRows / 2 * swizzle::kRowBytes};
      Run runs[] = {*reinterpret_cast<const Run*>(from + at[0]), *reinterpret_cast<const Run*>(from + at[1])};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 2; ++j) runs[i].x[j] = center.centered_halves(runs[i].x[j], offsets.x[j]);
        *reinterpret_cast<Run*>(tile_.bytes + at[i]) = runs[i];
      }
    }
    ptx::fence_async_proxy_as_warp();
    keys.release();
    arrive_as_warp(barriers_.full);
  }

  // For the consumers, which have no register for another PipelineState: `phase` is the K tile's.
  FMHA_DEVICE auto wait(u32 phase) const {
    barriers_.full.wait(phase);
    return tile_.view();
  }
  FMHA_DEVICE void release() const { arrive_as_warp(barriers_.empty); }

 private:
  Tile& tile_;
  Barriers& barriers_;
};

}  // namespace fmha
