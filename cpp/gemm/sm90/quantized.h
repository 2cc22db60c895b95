// The quantized matmul for Hopper; see docs/internals/matmul-kernels.md and 8-bit-matmul.md.
#pragma once

#include "gemm/epilogue/partial_sums.h"
#include "gemm/epilogue/rescaling.h"
#include "gemm/scheduler/quantized.h"
#include "gemm/sm90/mainloop.h"
#include "tile/paired_pipeline.h"
#include "tile/warp_specialization.h"

namespace fmha {

// It computes y's transpose, so that the decoded weights are the operand that wgmma takes from registers.
template <Sm90QuantizedConfig kConfig>
class QuantizedMatmulSm90 {
  static constexpr QuantizedTiling kTiling = kConfig.tiling;
  static constexpr int kSlices = kTiling.slices, kStages = kTiling.stages, kSplits = kConfig.k_splits;
  static constexpr int kSliceWarps = kTiling.n / fragment::kWarpRows, kConsumers = kConfig.kConsumers;
  static constexpr int kThreads = kConsumers * kWarpgroupSize, kChunkK = kTiling.k / 2;
  static constexpr int kSumsOffset = kConfig.partial_sum_offset(), kControlOffset = kConfig.control_offset();
  static constexpr bool kPersistent = !kConfig.has_partial_sums(), kHasTable = kTiling.format.has_table(),
                        kSumsReuseStages = kConfig.sums_reuse_stages();
  // With few rows, the consumers need no more registers than they start with.
  static constexpr bool kMovesRegisters = kTiling.m > 128 || kConfig.blocks_per_sm > 1;
  static constexpr int kProducerRegisters = 40;  // To find tiles.
  static constexpr int kConsumerRegisters =
      sm90::consumer_registers(kConsumers, kProducerRegisters, kConfig.blocks_per_sm);
  static constexpr int kStartBarrier = PingPong<kConsumers>::kFirstFreeBarrier,
                       kConsumersBarrier = kStartBarrier + 1, kFirstWarpgroupBarrier = kStartBarrier + 2;
  static constexpr int kStartThreads = kThreads + kSlices * kWarpSize;
  // Tiles are so short that the consumers would notice the time to find each, so the producer tells them.
  static constexpr bool kQueuesTiles = kTiling.is_8bit();
  static constexpr int kTogether = kTiling.blocks_together();
  static_assert(kSlices * kSliceWarps * kWarpSize == kThreads);
  static_assert((kPersistent || !kTiling.is_8bit()) && (!kTiling.paired || (kPersistent && kTiling.halves)));

  using Stage = QuantizedStage<kTiling>;
  using StagePipeline = Conditional<kTiling.paired, PairedPipeline<Stage, kStages>, Pipeline<Stage, kStages>>;
  using Sums = PartialSums<kTiling, kSplits>;
  template <int kM>
  using TileSums = Accumulator<kM, AccumOf<kTiling.mma_dtype>>;

  struct Control {
    PipelineBarriers<kStages> pipelines[kSlices];
    ptx::Mbarrier sums_received;
    PipelineBarriers<2> tile_queue;
    QuantizedTile tiles[2];
  };
  static_assert(sizeof(Control) <= sm90::kControlBytes);

 public:
  using Params = Sm90QuantizedParams;

  // A small matmul would notice a barrier before the first copy. So unlike in `run_warp_specialized`, each
  // slice's producer warp sets up its own pipeline, and waits for nobody.
  static FMHA_DEVICE void run(const Params& params) {
    const int warp = ptx::warp_index();
    if (warp < kWarpgroupWarps) {
      if constexpr (kMovesRegisters) ptx::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp < kSlices) return produce(params, warp);
      if (warp == kWarpgroupWarps - 1 && ptx::elect_one()) {
        ptx::prefetch_tensor_map(params.maps.codes.map), ptx::prefetch_tensor_map(params.maps.scales.map),
            ptx::prefetch_tensor_map(params.maps.x.map);
        if constexpr (kTiling.format.extra_bytes() > 0) ptx::prefetch_tensor_map(params.maps.extras.map);
      }
    } else {
      if constexpr (kMovesRegisters) ptx::warpgroup_reg_alloc<kConsumerRegisters>();
      // Taking turns was measured to gain only here.
      if constexpr (kTiling.transposed && kTiling.format.bits == 4 && kTiling.m > 128 && kSlices == 1) {
        consume(params.job, warp - kWarpgroupWarps,
                PingPong<kConsumers>(floor_div(warp, kWarpgroupWarps) - 1));
      } else {
        consume(params.job, warp - kWarpgroupWarps);
      }
    }
  }

 private:
  static FMHA_DEVICE Control& control() {
    return *reinterpret_cast<Control*>(ptx::dynamic_shared() + kControlOffset);
  }
  static FMHA_DEVICE int split() { return u32(ptx::block_index()) % kSplits; }
  static FMHA_DEVICE void sync_consumers() { ptx::named_sync(kConsumersBarrier, kThreads); }

  static FMHA_DEVICE StagePipeline pipeline_of(int slice) {
    return {reinterpret_cast<Stage(*)[kStages]>(ptx::dynamic_shared())[slice], control().pipelines[slice]};
  }

  template <int kM, int kK>
  static FMHA_DEVICE auto x_of(const Stage& stage, int chunk) {
    return SharedView<kTiling.mma_dtype, kM, kK, kTiling.m>::at(stage.bytes).from_column(chunk * kK);
  }

  // It ends with an empty tile.
  static FMHA_DEVICE auto tile_queue() { return Pipeline(control().tiles, control().tile_queue); }

  template <class Use>
  static FMHA_DEVICE void for_each_consumed_tile(const QuantizedJob& job, int slice, Use use) {
    if constexpr (kQueuesTiles) {
      for (auto queue = tile_queue();;) {
        const QuantizedTile& queued = queue.wait();
        const QuantizedTile tile{queued.batch,
                                 queued.y_batch,
                                 {ptx::uniform(queued.rows.begin), ptx::uniform(queued.rows.end)},
                                 queued.first_n,
                                 ptx::uniform(queued.k)};
        ptx::sync_warp(), queue.release();
        if (tile.rows.empty()) return;
        use(tile, KRange{0, kTiling.k, tile.k});
      }
    } else {
      for_each_tile(job, slice, use);
    }
  }

  template <class Use>
  static FMHA_DEVICE void for_each_tile(const QuantizedJob& job, int slice, Use use) {
    int index = floor_div(ptx::block_index(), kSplits * kTogether);
    do {
      const QuantizedTile tile = find_tile<kTiling>(job, index);
      if ((kTiling.ragged || kTiling.halves) && tile.rows.empty()) continue;
      use(tile, KRange{(split() * kSlices + slice) * kTiling.k, kSplits * kSlices * kTiling.k, tile.k});
    } while (kPersistent && (index += floor_div(ptx::block_count(), kTogether)) < job.tiles());
  }

  static FMHA_DEVICE void produce(const Params& params, int slice) {
    if (kQueuesTiles && ptx::elect_one()) control().tile_queue.init(kSliceWarps);
    if (ptx::elect_one()) control().pipelines[slice].init(kSliceWarps * kTogether), ptx::fence_async_proxy();
    ptx::sync_warp();
    ptx::named_arrive(kStartBarrier, kStartThreads);
    if constexpr (kTiling.paired) ptx::arrive_at_cluster(), ptx::wait_for_cluster();

    constexpr int kWeightBytes = kTiling.weight_bytes(), kBoxRows = kTiling.x_box().rows;
    const bool weight_read_once =
        kTiling.ragged ? kTiling.m <= 32 : kTiling.one_tile_high || params.job.m <= kTiling.m;
    StagePipeline pipeline = pipeline_of(slice);
    auto queue = tile_queue();
    const auto enqueue = [&](QuantizedTile tile) {
      if constexpr (kQueuesTiles)
        queue.fill([&](QuantizedTile& place, ptx::Mbarrier& full) { place = tile, full.arrive(); });
    };
    for_each_tile(params.job, slice, [&](const QuantizedTile& tile, KRange k_range) {
      enqueue(tile);
      struct Source {
        const TensorMap& map;
        int batch;
        bool read_once;
      };
      const auto source = [&](const MappedMatrix& x, bool read_once) {
        return Source{x.map, x.batches.at<kTiling.batch_runs>(tile.batch), read_once};
      };
      const QuantizedOperands<MappedMatrix>& maps = params.maps;
      const QuantizedOperands<Source> sources{source(maps.x, false), source(maps.codes, weight_read_once),
                                              source(maps.scales, weight_read_once),
                                              source(maps.extras, weight_read_once)};
      const int bytes = kWeightBytes + Stage::x_boxes(tile) * least(params.job.m, kBoxRows) * kTiling.k *
                                           bytes_of(kTiling.mma_dtype);
      producer_mainloop(pipeline, k_range, bytes, [&](Stage& stage, int k, ptx::Mbarrier& full) {
        const auto load = [&]<Box>(char* to, Source from, int row, int column) {
          const ptx::BoxOrigin at{from.batch, row, 0, column};
          from.read_once ? ptx::tma_load_evict_first(to, from.map, at, full)
                         : ptx::tma_load(to, from.map, at, full);
        };
        stage.fill_weight(sources, tile, k, load);
        // With more of the weight on its way by then, the gather's own loads would come late.
        if (kConfig.follows_gather && k == k_range.first) ptx::wait_for_previous_kernel();
        if constexpr (kTiling.paired) {
          stage.fill_x(sources.x, tile, k, [&]<Box>(char* to, Source from, int row, int column) {
            ptx::tma_load_to_pair(to, from.map, {from.batch, row, 0, column}, full);
          });
        } else {
          stage.fill_x(sources.x, tile, k, load);
        }
        // A load by the consumers would hold up the first stage of each tile.
        if constexpr (kTiling.rounds_weights()) {
          const float* inverses = params.job.rounded.inverses_of(tile.batch, params.job.n) + tile.first_n;
          ptx::tma_load_bytes(stage.bytes + Stage::kInverses, inverses, kTiling.n * sizeof(float), full);
        }
      });
    });
    enqueue({});
    if constexpr (kTiling.paired) pipeline.drain();
  }

  template <class... Turns>
  static FMHA_DEVICE void consume(const QuantizedJob& job, int warp, Turns... turns) {
    if constexpr (kSplits > 1) {
      if (warp == 0 && ptx::elect_one()) {
        control().sums_received.init(1);
        control().sums_received.arrive_expect_tx(Sums::bytes_to_receive(split()));
      }
      if constexpr (!kSumsReuseStages) ptx::arrive_at_cluster();
    }
    if constexpr (kTiling.paired) ptx::arrive_at_cluster(), ptx::wait_for_cluster();
    const int slice = kSlices > 1 ? floor_div(warp, kSliceWarps) : 0;
    const int first_n = (warp & (kSliceWarps - 1)) * fragment::kWarpRows;
    StagePipeline pipeline = pipeline_of(slice);
    Levels<kTiling> levels(ptx::dynamic_shared());
    const LanePlace<kTiling> place(first_n);
    const int thread = warp * kWarpSize + ptx::lane();
    if constexpr (!kHasTable) levels.template fill<kThreads>(nullptr, thread);
    ptx::named_sync(kStartBarrier, kStartThreads);

    const float* filled = nullptr;
    for_each_consumed_tile(job, slice, [&](const QuantizedTile& tile, KRange k_range) {
      const QuantizedEpilogue<kTiling> epilogue(job, tile, lane_cells(tile, first_n));
      if (const float* table = table_of<kTiling>(job, tile.batch); kHasTable && table != filled) {
        if (filled) sync_consumers();
        levels.template fill<kThreads>(filled = table, thread);
        sync_consumers();
      }
      const auto decoder_of = [&](const Stage& stage, int k) {
        return Decoder<kTiling>(stage, stage.origin(tile, k), levels, place);
      };
      const auto multiply = [&]<int kM>(TileSums<kM> acc) {
        if constexpr (kTiling.is_8bit()) {
          multiply_in_8_bits(job, tile, warp, acc, epilogue, pipeline, decoder_of);
        } else {
          accumulate<FragmentA<kTiling.dtype, kChunkK>>(
              acc, pipeline, k_range, decoder_of,
              [](const auto& decoder, auto& weights, int k) { decoder.decode(weights, k); }, turns...);
          if constexpr (kPersistent) {
            epilogue.template finish<kM / kPatchM>([](int) { return true; },
                                                   [&](int i) { return patch_of(acc, i); });
          } else {
            reduce_split_k(epilogue, Sums::source_of(split(), slice), first_n, acc);
          }
        }
      };
      if constexpr (kTiling.halves) {
        if (Stage::x_boxes(tile) == 1) return multiply(TileSums<kTiling.m / 2>{});
      }
      multiply(TileSums<kTiling.m>{});
    });
  }

  template <int kM, class DecoderOf>
  static FMHA_DEVICE void multiply_in_8_bits(const QuantizedJob& job, const QuantizedTile& tile, int warp,
                                             TileSums<kM>& acc, const QuantizedEpilogue<kTiling>& epilogue,
                                             StagePipeline& pipeline, DecoderOf decoder_of) {
    const auto all = [](int) { return true; };
    // Rows of no group give zeros, even if their scales are NaN.
    if (kTiling.ragged && tile.k == 0)
      return epilogue.template finish<kM / kPatchM>(all, [](int) { return AccumVector{}; });

    constexpr int kRowScales = kConfig.row_scales_offset(0),
                  kRowScaleBytes = kConfig.row_scales_offset(1) - kRowScales;
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const auto sync = [&] { ptx::named_sync(kFirstWarpgroupBarrier + consumer, kWarpgroupSize); };
    sync();
    Rescaling<kTiling> rescaling(
        job, tile, lane_cells(tile, warp * fragment::kWarpRows),
        reinterpret_cast<RowScale*>(ptx::dynamic_shared() + kRowScales + consumer * kRowScaleBytes));
    const KRange k_range{0, kTiling.k, tile.k};
    if constexpr (kTiling.mma_dtype == DType::kInt8) {
      accumulate<RegisterOperand<DType::kInt8, kChunkK>>(
          acc, pipeline, k_range, decoder_of, [&](const auto& decoder, auto& weights, int k) {
            rescaling.count(weights, decoder.decode(weights, k));
          });
    } else {
      accumulate_by_blocks(acc, pipeline, k_range, decoder_of);
    }
    rescaling.prepare(), sync();
    epilogue.template finish<kM / kPatchM>(all, [&](int i) { return rescaling.total(acc, i); });
  }

  // `decode(decoder, weights, k)` sets a chunk's weights.
  template <class Weights, int kM, class T, class DecoderOf, class Decode, class... Turns>
  static FMHA_DEVICE void accumulate(Accumulator<kM, T>& acc, StagePipeline& pipeline, KRange k_range,
                                     DecoderOf decoder_of, Decode decode, Turns... turns) {
    const auto open = [&](const Stage& stage, int k) {
      return [decoder = decoder_of(stage, k), &stage, decode](int chunk, Weights& weights) {
        decode(decoder, weights, chunk * kChunkK);
        return x_of<kM, kChunkK>(stage, chunk).transposed();
      };
    };
    StagePipeline trailing = consumer_mainloop<Weights>(acc, pipeline, k_range, open, turns...);
    if (kPersistent && k_range.end > 0) trailing.release();
  }

  template <int kM, class DecoderOf>
  static FMHA_DEVICE void accumulate_by_blocks(Accumulator<kM>& acc, StagePipeline& pipeline, KRange k_range,
                                               DecoderOf decoder_of) {
    static_assert(kTiling.format.scale_granularity() >= kTiling.k);
    using Weights = Scaled<RegisterOperand<kTiling.mma_dtype, kTiling.k>>;
    promoting_mainloop<Weights, 1>(acc, pipeline, k_range, [&](const Stage& stage, int k) {
      return [decoder = decoder_of(stage, k), &stage](int, Weights& weights) {
        decoder.decode(weights, 0), weights.scales = decoder.scales();
        return x_of<kM, kTiling.k>(stage, 0).transposed();
      };
    });
  }

  static FMHA_DEVICE void reduce_split_k(const QuantizedEpilogue<kTiling>& epilogue, int source, int first_n,
                                         const Accumulator<kTiling.m>& acc) {
    Sums& sums = *reinterpret_cast<Sums*>(ptx::dynamic_shared() + kSumsOffset);
    ptx::Mbarrier& received = control().sums_received;
    if constexpr (kSumsReuseStages) kSplits > 1 ? ptx::arrive_at_cluster() : sync_consumers();
    if constexpr (kSplits > 1) ptx::wait_for_cluster();
    sums.send(source, first_n, acc, [&](int rank, AccumVector& place, AccumVector x) {
      if constexpr (kSplits > 1)
        ptx::store_in_cluster(rank, place, x, received);
      else
        place = x;
    });
    epilogue.template finish<kTiling.m / kPatchM>([&](int i) { return Sums::owns(source, first_n, i); },
                                                  [&](int i) { return sums.total(source, first_n, acc, i); },
                                                  [&] { kSplits > 1 ? received.wait(0) : sync_consumers(); });
  }
};

}  // namespace fmha
