// The tile sizes of the warp family. A thread block keeps a stationary tile, and streams blocks of rows past.
#pragma once

#include "base/fragment.h"
#include "base/swizzle.h"

namespace fmha {

// The MMA instruction; tile/atoms/float.h has a class for each.
enum class Atom { kAmpere, kTuring, kVolta, kTf32, kFma, kDp4a };

struct WarpTiling {
  DType dtype;
  Atom atom;
  int warps;
  int row_tiles;  // Tiles of 16 rows for each warp. With two, each B fragment is used twice.
  int block_rows;
  int copying_warps = 0;  // Extra warps that only copy: one warp cannot issue cp.async fast enough.
  FMHA_FIELDS(WarpTiling, dtype, atom, warps, row_tiles, block_rows, copying_warps);

  FMHA_CONSTEXPR int threads() const { return (warps + copying_warps) * kWarpSize; }
  FMHA_CONSTEXPR int warp_rows() const { return row_tiles * fragment::kWarpRows; }
  FMHA_CONSTEXPR int stationary_rows() const { return warps * warp_rows(); }

  FMHA_CONSTEXPR int stationary_bytes(int columns) const {
    return swizzle::tile_bytes(stationary_rows(), columns, bytes_of(dtype));
  }
  FMHA_CONSTEXPR int block_bytes(int columns) const {
    return swizzle::tile_bytes(block_rows, columns, bytes_of(dtype));
  }
};

// Not a member function, which nvcc could call at run time only on a local copy of the tiling.
template <WarpTiling kTiling>
FMHA_CONSTEXPR bool is_copy_warp(int warp) {
  return kTiling.copying_warps > 0 && warp >= kTiling.warps;
}

// How stationary @ streamed^T is cut along its K axis, of `dim` columns, into chunks of one stage each.
struct Chunking {
  int dim;
  int chunk;      // A multiple of 16, and of a slab's width if there are several chunks.
  bool resident;  // The stationary rows stay in shared memory; otherwise each chunk reloads its columns.
  FMHA_FIELDS(Chunking, dim, chunk, resident);

  FMHA_CONSTEXPR int chunks() const { return ceil_div(dim, chunk); }
  FMHA_CONSTEXPR int resident_bytes(WarpTiling tiling) const {
    return resident ? tiling.stationary_bytes(chunks() * chunk) : 0;
  }
  FMHA_CONSTEXPR int stage_bytes(WarpTiling tiling) const {
    return tiling.block_bytes(chunk) + (resident ? 0 : tiling.stationary_bytes(chunk));
  }
};

// Double buffering.
constexpr int kWarpStages = 2;

}  // namespace fmha
