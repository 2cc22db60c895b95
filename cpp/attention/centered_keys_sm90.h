// A copy of a tile of keys less their center, for the product that gives the queries' gradient. The scores
// need the keys as they are.
#pragma once

#include "attention/key_center.h"
#include "tile/ring.h"
#include "tile/shared.h"

namespace fmha {

// kWriters spare warps make the copy while the consumers store one tile's gradients and start on the next.
template <class Tile, DType kType, int kRows, int kDim, int kWriters>
class CenteredKeys {
  // A lane keeps to one run of 8 columns, and so needs only 4 registers for the center.
  static constexpr int kRowLanes = swizzle::slabs(kDim) * 8, kRowsAtOnce = kWarpSize / kRowLanes;
  using Run = Vector<u32, 4>;

 public:
  struct Barriers {
    ptx::Barrier full, empty;

    FMHA_DEVICE void init(int reading_warps) { full.init(kWriters), empty.init(reading_warps); }
  };

  FMHA_DEVICE CenteredKeys(Tile& tile, Barriers& barriers) : tile_(tile), barriers_(barriers) {}

  // For the writers, which are among the readers of `keys`.
  template <class Keys>
  FMHA_DEVICE void write(int writer, Keys& keys, KeyCenter<kType, kDim> center) {
    const int column = ptx::lane() % kRowLanes * 8;
    const Run offsets = center.offsets_from(column);
    const char* from = keys.wait().bytes;
    barriers_.empty.wait(at_.lap() ^ 1);
#pragma unroll 1
    for (int first = 2 * writer * kRowsAtOnce; first < kRows; first += 2 * kWriters * kRowsAtOnce) {
      const int row = first + ptx::lane() / kRowLanes;
      const int at[] = {swizzle::offset(kRows, row, column),
                        swizzle::offset(kRows, row + kRowsAtOnce, column)};
      Run runs[] = {*reinterpret_cast<const Run*>(from + at[0]), *reinterpret_cast<const Run*>(from + at[1])};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) runs[i].x[j] = center.half_distances(runs[i].x[j], offsets.x[j]);
        *reinterpret_cast<Run*>(tile_.bytes + at[i]) = runs[i];
      }
    }
    ptx::fence_async_proxy_as_warp();
    keys.release();
    arrive_as_warp(barriers_.full);
    at_.advance();
  }

  // For the consumers.
  FMHA_DEVICE auto wait() const {
    barriers_.full.wait(at_.lap());
    return tile_.view();
  }
  FMHA_DEVICE void release() {
    arrive_as_warp(barriers_.empty);
    at_.advance();
  }

 private:
  Tile& tile_;
  Barriers& barriers_;
  Cursor<1> at_;
};

}  // namespace fmha
