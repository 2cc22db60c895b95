// The forward kernel for Hopper; docs/internals/forward-kernel.md explains its schedule.
#pragma once

#include "attention/sm90/bias.h"
#include "attention/sm90/config.h"
#include "attention/sm90/forward_pipelines.h"
#include "attention/softmax/softmax.h"
#include "tile/epilogue_staging.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

template <Sm90ForwardConfig kConfig>
class ForwardSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = kConfig.consumers, kBlockKeys = kConfig.block_keys;
  static constexpr int kTileQueries = kConfig.tile_queries();
  static constexpr int kKeyChunks = ceil_div(kConfig.head_dim, kConfig.key_chunk_dim),
                       kSlices = kConfig.slices();
  static constexpr bool kStagesOutput = kConfig.staging_columns > 0;
  static_assert(kStagesOutput || !kConfig.queries_in_registers, "the staging's fence covers the reads of Q");

  using QueryTile = SharedTile<kType, fragment::kWarpgroupRows, kKeyChunks * kConfig.key_chunk_dim>;
  using KeyTile = SharedTile<kType, kBlockKeys, kConfig.key_chunk_dim>;
  using ValueTile = SharedTile<kType, kBlockKeys, kConfig.slice_dim>;
  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Biases = BiasPipeline<Frag, kTileQueries>;
  using Pipelines = ForwardPipelines<kConsumers, QueryTile, kConfig.query_stages, KeyTile, kConfig.key_stages,
                                     ValueTile, kConfig.value_stages, Biases>;
  using Softmax = OnlineSoftmax<kType, Frag>;
  using Output = Accumulator<ValueTile::kColumns>;

  struct Storage {
    typename Pipelines::Tiles tiles;
    // The bias and the staging buffers, in the kernels that have them. An array cannot be empty.
    char optional[Biases::kBytes + swizzle::tile_bytes(kTileQueries, kConfig.staging_columns) + 16];
    typename Pipelines::Barriers barriers;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90ForwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    ForwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    self.pipelines_.template run<kConfig.queries_in_registers>(
        self.job_, [&](WorkTile work) { return self.loads_of(work); }, [&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE ForwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        pipelines_(shared.tiles, shared.optional, shared.barriers) {}

  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures>({query_tile(work), work.head, work.batch}, kTileQueries, kBlockKeys);
  }

  // The schedule has a tile for each slice of the output's columns. Each of them computes the scores again.
  static FMHA_DEVICE int query_tile(WorkTile work) { return floor_div(work.tile, kSlices); }
  static FMHA_DEVICE int first_column(WorkTile work) { return u32(work.tile) % kSlices * kConfig.slice_dim; }

  FMHA_DEVICE auto loads_of(WorkTile work) {
    const auto key_rows = [&](const BatchMap& batches) {
      return MapRows::of<kFeatures.bounds>(batches.of_operand<kFeatures.sharing>(work.batch),
                                           job_.key_extents, job_.band_of<kFeatures>(work).columns);
    };
    const MapRows keys = key_rows(job_.key_batches), values = key_rows(job_.value_batches);
    const int query_batch = job_.query_batches.of_operand<kFeatures.sharing>(work.batch);
    const int key_head = job_.key_head(work),
              bias_matrix = Biases::matrix(job_.extras, work.batch, work.head);
    const auto first_query = [=](int consumer) {
      return query_tile(work) * kTileQueries + consumer * fragment::kWarpgroupRows;
    };
    const Frag frag{job_.extras, work.batch, work.head, first_query(0)};
    const KeyBiases<Frag> key_biases(frag);
    return TileLoads{blocks_of(work),
                     [=, this](int consumer) {
                       QueryTile::prefetch(params_.query, query_batch, first_query(consumer), work.head);
                     },
                     [=, this](auto pipeline, int consumer) {
                       pipeline.load(params_.query, query_batch, first_query(consumer), work.head);
                     },
                     [=, this](Block block) {
#pragma unroll
                       for (int chunk = 0; chunk < kKeyChunks; ++chunk)
                         pipelines_.k.load(params_.key, keys.batch, block.index * kBlockKeys + keys.shift,
                                           keys.head(key_head), chunk * kConfig.key_chunk_dim);
                     },
                     [=, this](Block block) {
                       if (kFeatures.segments && block.partial) prefetch_segments(frag, kTileQueries, block);
                       key_biases.prefetch(frag, block);
                       if constexpr (kConfig.value_stages == 1) prefetch_block(work, keys, values, block);
                       pipelines_.bias.load(params_.bias, bias_matrix, query_tile(work), block.index);
                       pipelines_.v.load(params_.value, values.batch, block.index * kBlockKeys + keys.shift,
                                         values.head(key_head), first_column(work));
                     }};
  }

  // With so few stages, a load that misses L2 stalls the consumers. The tiles of a head go through the blocks
  // together, so they take turns to prefetch one. If each prefetched them all, L2's traffic would cost as
  // much as it saves.
  FMHA_DEVICE void prefetch_block(WorkTile work, MapRows keys, MapRows values, Block current) const {
    constexpr int kAhead = 3, kSharers = 16;
    const int block = current.index - kAhead, head = job_.key_head(work);
    if (block < 0 || u32(block + work.tile) % kSharers != 0) return;
    SharedTile<kType, kBlockKeys, kConfig.head_dim>::prefetch(
        params_.key, keys.batch, block * kBlockKeys + keys.shift, keys.head(head));
    SharedTile<kType, kBlockKeys, kConfig.value_dim>::prefetch(
        params_.value, values.batch, block * kBlockKeys + values.shift, values.head(head));
  }

  // In each ping-pong turn a consumer starts two GEMMs: this block's P @ V, and the next block's Q @ K^T. The
  // next block may be the next tile's first, so the tensor cores do not drain between tiles.
  FMHA_DEVICE void consume(int warp) {
    const int consumer = floor_div(warp, kWarpgroupWarps);
    const PingPong<kConsumers> ping_pong(consumer);
    auto pipeline_q = pipelines_.q_of(consumer);
    FragmentA<kType, QueryTile::kColumns> Q;
    typename Softmax::Scores acc_S;
    typename Softmax::Weights P;
    Output acc_O{};  // Left uninitialised, it makes NVRTC 12.8 serialise the wgmmas.

    // The release of Q needs a proxy fence. The first tile has its own, and the others the epilogue's.
    const auto wait_for_Q = [&] {
      const QueryTile& tile = pipeline_q.wait();
      if constexpr (kConfig.queries_in_registers) {
        tile.read(Q, (warp & 3) * fragment::kWarpRows);
        fence_operand(Q);
      }
    };
    decltype(QueryTile{}.view()) Q_view;
    const auto locate_Q = [&] {
      Q_view = pipeline_q.current().view();
      if constexpr (kKeyChunks > 1) Q_view = Q_view.opaque();
    };
    const auto start_QK = [&](const KeyTile& keys, int chunk) {
      if constexpr (kConfig.queries_in_registers) {
        start_mma(acc_S, Q, keys.view().transposed());
      } else {
        start_mma(acc_S, Q_view.template columns<KeyTile::kColumns>(chunk * KeyTile::kColumns),
                  keys.view().transposed(), chunk > 0);
      }
    };
    // A wide head's K block comes in chunks of columns, each of which is refilled as soon as it has been
    // used.
    const auto start_other_chunks = [&](bool exists) {
#pragma unroll
      for (int chunk = 1; chunk < kKeyChunks; ++chunk) {
        if (exists) pipelines_.k.wait_for_next();
        start_QK(pipelines_.k.next(), chunk);
        wait_for_mma<1>();
        // If the stage depended on `exists`, ptxas would keep the descriptors in ordinary registers.
        exists ? pipelines_.k.release() : pipelines_.k.advance();
      }
    };
    const auto start_PV_and_QK = [&](bool accumulate, bool exists, auto meanwhile) {
      locate_Q();
      const auto values = pipelines_.v.wait().view();
      ping_pong.wait();
      start_mma(acc_O, P, values, accumulate);
      start_QK(pipelines_.k.current(), 0);
      if constexpr (kKeyChunks == 1) ping_pong.signal_next();
      meanwhile();
      wait_for_mma<1>(acc_O);
      pipelines_.v.release();
      if constexpr (kKeyChunks > 1) start_other_chunks(exists), ping_pong.signal_next();
    };

    WorkTile work = pipelines_.scheduler.receive();
    wait_for_Q(), locate_Q();
    start_QK(pipelines_.k.wait(), 0), start_other_chunks(true);
    if constexpr (kConfig.queries_in_registers) ptx::fence_async_proxy_as_warp();
    wait_for_mma<0>(acc_S);

    while (work.exists()) {
      const auto blocks = blocks_of(work);
      const Span positions = blocks.positions;
      const int first_row = query_tile(work) * kTileQueries + warp * fragment::kWarpRows;
      Softmax softmax({job_.extras, work.batch, work.head, first_row}, job_.band_of<kFeatures>(work),
                      job_.extras.scale_of<kFeatures>(work.batch, job_.scale));
      const auto release_QK = [&](int position) {
        pipelines_.k.release();
        if (position == (kConfig.queries_in_registers ? positions.end - 1 : positions.begin))
          pipeline_q.release();
      };

      softmax.load_ahead(blocks.at(positions.end - 1));
      release_QK(positions.end - 1);
      const auto first = softmax.prepare(blocks.at(positions.end - 1));
      softmax.add_first(acc_S, first, P, pipelines_.bias.take(warp));
#pragma unroll 1
      for (int position = positions.end - 2; position >= positions.begin; --position) {
        const Block block = blocks.at(position);
        softmax.load_ahead(block);
        pipelines_.k.wait();
        start_PV_and_QK(position != positions.end - 2, true, [] {});
        const auto prepared = softmax.prepare(block);
        const auto bias = pipelines_.bias.take(warp);
        wait_for_mma<0>(acc_S);
        release_QK(position);
        softmax.add(acc_S, prepared, P, acc_O, bias);
      }

      // After the last tile, S is of stale data and unused: ptxas would serialise a conditional wgmma.
      const WorkTile next = pipelines_.scheduler.receive();
      if (next.exists()) wait_for_Q(), pipelines_.k.wait();
      float normalisers[2];
      start_PV_and_QK(positions.size() > 1, next.exists(), [&] { softmax.finalize(normalisers, job_.lse); });
      epilogue(warp, work, first_row, softmax, acc_O, normalisers);
      wait_for_mma<0>(acc_S);
      work = next;
    }
    wait_for_staging();
  }

  FMHA_DEVICE void epilogue(int warp, WorkTile work, int first_row, const Softmax& softmax,
                            const Output& acc_O, const float (&normalisers)[2]) const {
    const auto rows_of = [&](void* array) {
      return GlobalRows<Element<kType>, kConfig.value_dim>(array, job_.output_extents, work.batch, first_row,
                                                           work.head);
    };
    if constexpr (kStagesOutput) {
      auto* staging =
          reinterpret_cast<OutputStaging<kType, kConfig.staging_columns>*>(shared_.optional + Biases::kBytes);
      staging[warp].store(params_.output_map, work.batch, first_row, work.head, acc_O, normalisers);
    } else {
      store<kType>(rows_of(params_.output), first_column(work), acc_O, normalisers);
    }
    if (kFeatures.dropout && params_.unscaled_output)
      softmax.store_unscaled(rows_of(params_.unscaled_output), first_column(work), acc_O, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  Storage& shared_;
  Pipelines pipelines_;
};

}  // namespace fmha
