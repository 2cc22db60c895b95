// The dot products of a block's held rows with a block of walked rows, for rows of any width.
#pragma once

#include "tile/warp_mma.h"

namespace fmha {

// A stage holds one chunk of the walked rows and then, unless they are resident, the same of the held rows.
template <WarpTiling kTiling, Chunking kChunking,
          class StationaryRows = GlobalRows<const Element<kTiling.dtype>, kChunking.dim>>
class ChunkedGemm {
  static constexpr int kThreads = kTiling.threads(), kChunk = kChunking.chunk, kChunks = kChunking.chunks();

 public:
  using Rows = StationaryRows;
  using StationaryTile = StagedTile<kTiling.dtype, kTiling.stationary_rows()>;
  using StreamedTile = StagedTile<kTiling.dtype, kTiling.block_rows>;
  using Acc = Accumulator<kTiling.block_rows>[kTiling.row_tiles];

  FMHA_DEVICE ChunkedGemm(char* resident, Rows stationary) : resident_{resident}, stationary_(stationary) {}

  FMHA_DEVICE StationaryTile resident() const { return resident_; }

  FMHA_DEVICE void load_resident() const {
    if constexpr (kChunking.resident) resident_.template load<kThreads, kChunks * kChunk>(stationary_, 0);
  }

  template <class StreamedRows>
  FMHA_DEVICE void load(char* stage, StreamedRows streamed, int chunk = 0) const {
    StreamedTile{stage}.template load<kThreads, kChunk>(streamed, chunk * kChunk);
    if constexpr (!kChunking.resident)
      stationary_in(stage, chunk).template load<kThreads, kChunk>(stationary_, chunk * kChunk);
  }

  // Adds the warp's products over one chunk.
  FMHA_DEVICE void add(Acc& acc, int warp, char* stage, int chunk = 0) const {
    warp_mma<kTiling.atom, kChunk>(acc,
                                   stationary_in(stage, chunk).from(warp * kTiling.warp_rows(), 0).rebased(),
                                   StreamedTile{stage}.transposed());
  }

  // Adds them over all chunks, of which the first is on its way. `load_next(stage)` starts what follows the
  // last.
  template <class Pipeline, class StreamedRows, class LoadNext>
  FMHA_DEVICE void add_all_chunks(Acc& acc, int warp, Pipeline& pipeline, StreamedRows streamed,
                                  LoadNext load_next) const {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      char* stage = pipeline.advance(
          [&](char* next) { chunk + 1 < kChunks ? load(next, streamed, chunk + 1) : load_next(next); });
      if (!is_copy_warp<kTiling>(warp)) add(acc, warp, stage, chunk);
    }
  }

 private:
  FMHA_DEVICE StationaryTile stationary_in(char* stage, int chunk) const {
    constexpr int kStreamedBytes = kTiling.block_bytes(kChunk);
    return kChunking.resident ? resident_.from(0, chunk * kChunk) : StationaryTile{stage + kStreamedBytes};
  }

  StationaryTile resident_;
  Rows stationary_;
};

}  // namespace fmha
