// The quantized matmul for Hopper; see docs/internals/matmul-kernels.md.
#pragma once

#include "gemm/epilogue/partial_sums.h"
#include "gemm/scheduler/quantized.h"
#include "gemm/sm90/mainloop.h"
#include "tile/warp_specialization.h"

namespace fmha {

// It computes y's transpose, so that the decoded weights are the operand that wgmma takes from registers.
template <Sm90QuantizedConfig kConfig>
class QuantizedMatmulSm90 {
  static constexpr QuantizedTiling kTiling = kConfig.tiling;
  static constexpr int kSlices = kTiling.slices, kStages = kTiling.stages, kSplits = kConfig.k_splits;
  static constexpr int kSliceWarps = kTiling.n / fragment::kWarpRows, kWarps = kSlices * kSliceWarps;
  static constexpr int kThreads = kWarps * kWarpSize, kChunkK = kTiling.k / 2;
  static constexpr int kSumsOffset = kConfig.partial_sum_offset(), kControlOffset = kConfig.control_offset();
  // A warp takes about 100 clocks to issue a copy, which matters for short stages.
  static constexpr int kProducersOfSlice = kTiling.m <= 32 ? kWarpgroupWarps / kSlices : 1;
  static constexpr int kProducerRegisters = 40;
  static constexpr bool kPersistent = !kConfig.has_partial_sums();

  using Stage = QuantizedStage<kTiling>;
  using StagePipeline = Pipeline<Stage, kStages>;
  using Sums = PartialSums<kTiling, kSplits, kWarps>;

  struct Control {
    PipelineBarriers<kStages> pipelines[kSlices];
    ptx::Mbarrier sums_received;
  };
  static_assert(kThreads >= 256 && sizeof(Control) <= sm90::kControlBytes);

 public:
  using Params = Sm90QuantizedParams;

  static FMHA_DEVICE void run(const Params& params) {
    if (ptx::thread_index() == kWarpSize) {
      ptx::prefetch_tensor_map(params.maps.codes.map), ptx::prefetch_tensor_map(params.maps.scales.map),
          ptx::prefetch_tensor_map(params.maps.x.map);
      if constexpr (kTiling.format.extra_bytes() > 0) ptx::prefetch_tensor_map(params.maps.extras.map);
    }
    const auto init = [](int lane) {
      if (lane < kSlices * kStages) {
        PipelineBarriers<kStages>& barriers = control().pipelines[lane / kStages];
        barriers.full[lane % kStages].init(1), barriers.empty[lane % kStages].init(kSliceWarps);
      }
      if (kSplits > 1 && lane == 0) control().sums_received.init(1);
    };
    run_warp_specialized<kConfig.consumers(), kConfig.blocks_per_sm, kProducerRegisters>(
        init, [&](int warp) { produce(params, warp); },
        [&](int warp) {
          // Decoding for the transpose takes so long that the consumers must not do it at the same time.
          if constexpr (kTiling.transposed && kTiling.m > 128 && kSlices == 1) {
            consume(params.job, warp, PingPong<2>(floor_div(warp, kWarpgroupWarps)));
          } else {
            consume(params.job, warp);
          }
        });
  }

 private:
  static FMHA_DEVICE Control& control() {
    return *reinterpret_cast<Control*>(ptx::dynamic_shared() + kControlOffset);
  }
  static FMHA_DEVICE int split() { return u32(ptx::block_index()) % kSplits; }
  static FMHA_DEVICE void sync_consumers() { ptx::named_sync(PingPong<2>::kFirstFreeBarrier, kThreads); }

  static FMHA_DEVICE StagePipeline pipeline_of(int slice) {
    return {reinterpret_cast<Stage(*)[kStages]>(ptx::dynamic_shared())[slice], control().pipelines[slice]};
  }

  template <class Use>
  static FMHA_DEVICE void for_each_tile(const QuantizedJob& job, int slice, Use use) {
    int index = floor_div(ptx::block_index(), kSplits);
    do {
      const QuantizedTile tile = find_tile<kTiling>(job, index);
      if ((kTiling.ragged || kTiling.halves) && tile.rows.empty()) continue;
      use(tile, KRange{(split() * kSlices + slice) * kTiling.k, kSplits * kSlices * kTiling.k, tile.k});
    } while (kPersistent && (index += ptx::block_count()) < job.tiles());
  }

  static FMHA_DEVICE void produce(const Params& params, int warp) {
    constexpr int kWeightBytes = kTiling.weight_bytes(), kBoxRows = kTiling.x_box().rows;
    const int slice = floor_div(warp, kProducersOfSlice), rank = u32(warp) % kProducersOfSlice;
    if (slice >= kSlices) return;
    const bool weight_read_once = kTiling.ragged ? kTiling.m <= 32 : params.job.m <= kTiling.m;
    StagePipeline pipeline = pipeline_of(slice);
    for_each_tile(params.job, slice, [&](const QuantizedTile& tile, KRange k_range) {
      const auto batch_of = [&](const MappedMatrix& x) {
        return x.batches.at<kTiling.batch_runs>(tile.batch);
      };
      const QuantizedOperands<MappedMatrix>& maps = params.maps;
      struct Source {
        const TensorMap& map;
        int batch;
        bool read_once;
      };
      const auto weight = [&](const MappedMatrix& x) { return Source{x.map, batch_of(x), weight_read_once}; };
      const QuantizedOperands<Source> sources{{maps.x.map, batch_of(maps.x), false},
                                              weight(maps.codes),
                                              weight(maps.scales),
                                              weight(maps.extras)};
      const int bytes = kWeightBytes + Stage::x_boxes(tile) * least(params.job.m, kBoxRows) * kTiling.k * 2;
      producer_mainloop(pipeline, k_range, rank == 0 ? bytes : 0,
                        [&](Stage& stage, int k, ptx::Mbarrier& full) {
                          int box = 0;
                          stage.fill(sources, tile, k, [&]<Box>(char* to, Source from, int row, int column) {
                            if (box++ % kProducersOfSlice != rank) return;
                            const ptx::BoxOrigin at{from.batch, row, 0, column};
                            from.read_once ? ptx::tma_load_evict_first(to, from.map, at, full)
                                           : ptx::tma_load(to, from.map, at, full);
                          });
                        });
    });
  }

  template <class... Turns>
  static FMHA_DEVICE void consume(const QuantizedJob& job, int warp, Turns... turns) {
    if constexpr (kSplits > 1 && kSumsOffset > 0) ptx::arrive_at_cluster();
    const int slice = kSlices > 1 ? floor_div(warp, kSliceWarps) : 0;
    const int first_n = (warp & (kSliceWarps - 1)) * fragment::kWarpRows;
    StagePipeline pipeline = pipeline_of(slice);
    Levels<kTiling> levels(ptx::dynamic_shared());
    const float* filled = nullptr;
    const auto fill = [&](const float* table) {
      levels.fill(filled = table, warp * kWarpSize + ptx::lane());
      if constexpr (kTiling.uses_lookup_table()) sync_consumers();
    };
    if constexpr (kTiling.format.codec != Codec::kTable) fill(nullptr);

    for_each_tile(job, slice, [&](const QuantizedTile& tile, KRange k_range) {
      const QuantizedEpilogue<kTiling> epilogue(
          job, tile,
          kPersistent ? lane_cells(tile, 0, first_n, kPatchM) : Sums::cells_of(tile, split(), warp));
      if (const float* table = table_of<kTiling>(job, tile.batch);
          kTiling.format.codec == Codec::kTable && table != filled) {
        if (filled) sync_consumers();
        fill(table);
      }

      const auto multiply = [&]<int kM>(Accumulator<kM> acc) {
        using Weights = FragmentA<kTiling.dtype, kChunkK>;
        const auto open = [&](const Stage& stage, int k) {
          const Decoder<kTiling> decoder(stage, stage.origin(tile, k), levels, first_n);
          return [decoder, &stage](int chunk, Weights& weights) {
            decoder.decode(weights, chunk * kChunkK);
            const auto x = SharedView<kTiling.dtype, kM, kChunkK, kTiling.m>::at(stage.bytes);
            return x.from_column(chunk * kChunkK).transposed();
          };
        };
        StagePipeline trailing = consumer_mainloop<Weights>(acc, pipeline, k_range, open, turns...);
        if constexpr (kPersistent) {
          if (tile.k > 0) trailing.release();
          epilogue.finish([&](auto take) {
#pragma unroll
            for (int i = 0; i < kM / kPatchM; ++i) take(i, patch_of(acc, i));
          });
        } else {
          const Sums& sums = send(slice, first_n, acc);
          epilogue.finish([&](auto take) {
            kSplits > 1 ? control().sums_received.wait(0) : sync_consumers();
            sums.for_each_total(tile, split(), warp, take);
          });
        }
      };
      if constexpr (kTiling.halves) {
        if (Stage::x_boxes(tile) == 1) return multiply(Accumulator<kTiling.m / 2>{});
      }
      multiply(Accumulator<kTiling.m>{});
    });
  }

  // Sends a warp's partial sums to the blocks that add them up.
  static FMHA_DEVICE const Sums& send(int slice, int first_n, const Accumulator<kTiling.m>& acc) {
    Sums& sums = *reinterpret_cast<Sums*>(ptx::dynamic_shared() + kSumsOffset);
    if constexpr (kSplits == 1) {
      if constexpr (kSumsOffset == 0) sync_consumers();
      sums.send(slice, first_n, acc, [](int, AccumVector& place, AccumVector x) { place = x; });
    } else {
      ptx::Mbarrier& received = control().sums_received;
      if (ptx::thread_index() == kWarpgroupSize) received.arrive_expect_tx(Sums::bytes_to_receive(split()));
      if constexpr (kSumsOffset == 0) ptx::arrive_at_cluster();
      ptx::wait_for_cluster();
      sums.send(split() * kSlices + slice, first_n, acc, [&](int rank, AccumVector& place, AccumVector x) {
        ptx::store_in_cluster(rank, place, x, received);
      });
    }
    return sums;
  }
};

}  // namespace fmha
