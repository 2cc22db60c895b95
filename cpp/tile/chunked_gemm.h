// acc += stationary @ streamed^T for any head dim, a chunk of K at a time. Attention uses it for S and dP.
#pragma once

#include "tile/warp_mma.h"

namespace fmha {

// A stage holds one chunk of the streamed rows and then, unless they are resident, of the stationary rows.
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
    if constexpr (!kChunking.resident) {
      // A zero that the compiler cannot see, or it keeps each row's address and bound in registers, and
      // spills.
      const Rows rows = stationary_.from(ptx::uniform(0));
      stationary_in(stage, chunk).template load<kThreads, kChunk>(rows, chunk * kChunk);
    }
  }

  FMHA_DEVICE void add(Acc& acc, int warp, char* stage, int chunk = 0) const {
    warp_mma<kTiling.atom, kChunk>(acc,
                                   stationary_in(stage, chunk).from(warp * kTiling.warp_rows(), 0).rebased(),
                                   StreamedTile{stage}.transposed());
  }

  // The first chunk must be loading already. `load_next(stage)` starts the load that follows the last chunk.
  // A warp that `only_copies` leaves `acc` as it is.
  template <class Pipeline, class StreamedRows, class LoadNext>
  FMHA_DEVICE void add_all_chunks(Acc& acc, int warp, Pipeline& pipeline, StreamedRows streamed,
                                  LoadNext load_next, bool only_copies = false) const {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      char* stage = pipeline.advance(
          [&](char* next) { chunk + 1 < kChunks ? load(next, streamed, chunk + 1) : load_next(next); },
          [](char* landed) { StreamedTile{landed}.template widen<kThreads, kChunk, StreamedRows>(); });
      if (!only_copies) add(acc, warp, stage, chunk);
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
