// The forward kernel for Hopper; docs/internals/forward-kernel.md explains its schedule.
#pragma once

#include "attention/forward/int8_scores.h"
#include "attention/forward/kv_rows.h"
#include "attention/forward/output.h"
#include "attention/sm90/bias.h"
#include "attention/sm90/config.h"
#include "attention/sm90/forward_pipelines.h"
#include "attention/sm90/gather.h"
#include "attention/softmax/softmax.h"
#include "tile/epilogue_staging.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

template <Sm90ForwardConfig kConfig>
class ForwardSm90 {
  static constexpr DType kType = kConfig.dtype, kQkType = kConfig.qk_dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = kConfig.consumers, kBlockKeys = kConfig.block_keys;
  static constexpr int kTileQueries = kConfig.tile_queries(), kConsumerQueries = consumer_queries(kFeatures),
                       kHeads = kFeatures.packed_gqa_heads;
  static constexpr int kKeyChunks = ceil_div(kConfig.head_dim, kConfig.key_chunk_dim),
                       kSlices = kConfig.slices();
  static constexpr bool kStagesOutput = kConfig.staging_columns > 0, kGathers = kConfig.gathers(),
                        kInt8 = kQkType == DType::kInt8;

  using QueryTile = SharedTile<kQkType, fragment::kWarpgroupRows, kKeyChunks * kConfig.key_chunk_dim>;
  using KeyTile = Conditional<kInt8, Int8KeyTile<kBlockKeys, kConfig.key_chunk_dim>,
                              SharedTile<kType, kBlockKeys, kConfig.key_chunk_dim>>;
  using ValueTile = SharedTile<kType, kBlockKeys, kConfig.slice_dim>;
  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Biases = BiasPipeline<Frag, kConfig.tile_rows()>;
  using Gatherer = Gather<kType, kConfig.kv>;
  using Pipelines = ForwardPipelines<kConsumers, QueryTile, kConfig.query_stages, KeyTile, kConfig.key_stages,
                                     ValueTile, kConfig.value_stages, Biases,
                                     Conditional<kGathers, Gatherer, TmaLoader>, kConfig.transposed_stages>;
  using Softmax = OnlineSoftmax<kType, Frag, kType == DType::kFloat32, kInt8>;
  using Output = Accumulator<ValueTile::kColumns>;

  struct Storage {
    typename Pipelines::Tiles tiles;
    // The bias, and the staging buffers or the transposed values, in the kernels that have them. An array
    // cannot be empty.
    char optional[Biases::kBytes + swizzle::tile_bytes(kConfig.tile_rows(), kConfig.staging_columns) +
                  kConfig.transposed_bytes() + 16];
    typename Pipelines::Barriers barriers;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

 public:
  using Params = Sm90ForwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    ForwardSm90 self(params, *reinterpret_cast<Storage*>(ptx::dynamic_shared()));
    self.pipelines_.template run<kConfig.queries_in_registers>(
        [&](int index) { return self.tile_at(index); }, self.job_.tile_counter,
        [&](WorkTile work) { return self.loads_of(work); }, [&](int warp) { self.consume(warp); });
  }

 private:
  FMHA_DEVICE ForwardSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        shared_(shared),
        pipelines_(shared.tiles, shared.optional, shared.barriers),
        landed_k_(pipelines_.k),
        landed_v_(pipelines_.v) {}

  // There is a work tile for each slice of the output's columns. Each of them computes the scores again.
  FMHA_DEVICE WorkTile tile_at(int index) const {
    if constexpr (!kFeatures.listed) return job_.schedule.at(index);
    const WorkTile work = job_.tile_at<kFeatures>(floor_div(index, kSlices));
    return {work.exists() ? index : work.tile, work.head, work.batch};
  }
  static FMHA_DEVICE WorkTile query_tile(WorkTile work) {
    return {floor_div(work.tile, kSlices), work.head, work.batch};
  }
  static FMHA_DEVICE int first_column(WorkTile work) { return u32(work.tile) % kSlices * kConfig.slice_dim; }

  FMHA_DEVICE Span queries_of(WorkTile work) const {
    return job_.queries_of<kFeatures>(query_tile(work), kTileQueries);
  }
  FMHA_DEVICE Band band_of(WorkTile work) const { return job_.band_of<kFeatures>(query_tile(work)); }
  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures>(query_tile(work), kTileQueries, kBlockKeys);
  }

  FMHA_DEVICE Frag frag_of(WorkTile work, int warp) const {
    const Span queries = queries_of(work);
    const int consumer = floor_div(warp, kWarpgroupWarps),
              unused = consumer * (fragment::kWarpgroupRows % kHeads);
    return {job_.extras, work.batch, work.head * kHeads,
            queries.begin * kHeads + warp * fragment::kWarpRows - unused,
            least(queries.end, queries.begin + (consumer + 1) * kConsumerQueries)};
  }

  FMHA_DEVICE auto loads_of(WorkTile work) {
    const auto blocks = blocks_of(work);
    const Span queries = queries_of(work);
    const auto first_query = [=, this](int consumer) {
      const int first = queries.begin + consumer * kConsumerQueries;
      // A consumer with no rows of its own gets zeros, on which the tensor cores draw less power.
      return kFeatures.listed && first >= queries.end ? job_.extras.queries : first;
    };
    const auto prefetch_q = [=, this](int consumer) {
      QueryTile::prefetch(params_.query, job_.query_batches.of_operand<kFeatures.sharing>(work.batch),
                          first_query(consumer), work.head * kHeads);
    };
    const auto load_q = [=, this](auto pipeline, int consumer) {
      load_queries<kFeatures>(pipeline, params_.query, job_, work, first_query(consumer));
    };
    if constexpr (kGathers) {
      const KvRows<kConfig.kv, kFeatures, kConfig.head_dim, kConfig.value_dim> kv(job_, params_.kv, work,
                                                                                  band_of(work), queries);
      const int first = blocks.at(blocks.positions.end - 1).index,
                last = blocks.at(blocks.positions.begin).index;
      const auto pool = [&](const TensorMap& map, const BatchMap& batches) {
        return PoolMap{map, batches.of_operand<kFeatures.sharing>(work.batch), job_.key_head(work)};
      };
      const PoolMap key_pool = pool(params_.key, job_.key_batches),
                    value_pool = pool(params_.value, job_.value_batches);
      return TileLoads{blocks, prefetch_q, load_q,
                       [=, this, keys = kv.keys()](Block block) {
                         gather_keys(keys, key_pool, block.index, block.index == first);
                       },
                       [=, this, values = kv.values()](Block block) {
                         gather_values<decltype(kv.keys())>(values.from(block.index * kBlockKeys), value_pool,
                                                            first_column(work), block.index == first,
                                                            block.index == last);
                       }};
    } else {
      const auto key_rows = [&](const BatchMap& batches) {
        return MapRows::of<kFeatures.bounds>(batches.of_operand<kFeatures.sharing>(work.batch),
                                             job_.key_extents, band_of(work).columns);
      };
      const MapRows keys = key_rows(job_.key_batches), values = key_rows(job_.value_batches);
      const int key_head = job_.key_head(work),
                bias_matrix = Biases::matrix(job_.extras, work.batch, work.head);
      const Frag frag = frag_of(work, 0);
      const KeyBiases<Frag> key_biases(frag);
      return TileLoads{blocks, prefetch_q, load_q,
                       [=, this](Block block) {
                         if constexpr (kInt8) {
                           load_int8_keys(work.batch, key_head, block.index * kBlockKeys);
                         } else {
                           load_keys(keys, key_head, block);
                         }
                       },
                       [=, this](Block block) {
                         if (kFeatures.segments && !kFeatures.listed && block.partial)
                           prefetch_segments(frag, kTileQueries, block);
                         key_biases.prefetch(frag, block);
                         if constexpr (kConfig.value_stages == 1 && !kConfig.transposed_stages)
                           prefetch_block(work, keys, values, block);
                         pipelines_.bias.load(params_.bias, bias_matrix, query_tile(work).tile, block.index);
                         pipelines_.v.load(params_.value, values.batch, block.index * kBlockKeys + keys.shift,
                                           values.head(key_head), first_column(work));
                       }};
    }
  }

  FMHA_DEVICE void load_keys(MapRows keys, int head, Block block) {
#pragma unroll
    for (int chunk = 0; chunk < kKeyChunks; ++chunk)
      pipelines_.k.load(params_.key, keys.batch, block.index * kBlockKeys + keys.shift, keys.head(head),
                        chunk * kConfig.key_chunk_dim);
  }

  FMHA_DEVICE void load_int8_keys(int batch, int head, int first) {
    pipelines_.k.fill([&](auto& tile, ptx::Mbarrier& full) {
      full.arrive_expect_tx(tile.kBytes + sizeof(tile.terms));
      tile.load(params_.key, batch, first, head, full);
      ptx::tma_load(tile.terms, params_.key_terms, {batch, first, head, 0}, full);
    });
  }

  // To keep loads in flight, 8-bit stages are widened a block late. A tile's last block is not, because the
  // next tile's Q waits for the consumers.
  static constexpr bool kWidensLate =
      Gatherer::kStores && kKeyChunks == 1 && kConfig.key_stages > 1 && kConfig.value_stages > 1;

  // With two stages, the next one is free only after the consumers' turn on the one that has landed.
  static constexpr bool kWidensFirst = kConfig.key_stages == 2;

  template <class Rows, class Pipeline>
  static FMHA_DEVICE void widen(Pipeline& landed, bool exists = true) {
    ptx::cp_async_commit_and_wait<kWidensFirst ? 1 : 2>();
    if (exists) Gatherer::template finish<Rows>(landed);
  }

  template <class Rows, class Pipeline>
  static FMHA_DEVICE void start_and_widen_previous(Pipeline& pipeline, Pipeline& landed, Rows rows,
                                                   int column, bool is_first) {
    if constexpr (kWidensFirst) widen<Rows>(landed, !is_first);
    Gatherer::start(pipeline.acquire(), rows, column), pipeline.advance();
    if constexpr (!kWidensFirst) widen<Rows>(landed, !is_first);
  }

  template <class Keys>
  FMHA_DEVICE void gather_keys(Keys keys, PoolMap pool, int block, bool is_first) {
    if constexpr (kConfig.kv.page_size > 0) keys.from((block - 1) * kBlockKeys).prefetch_pages(kBlockKeys);
    if constexpr (kWidensLate) {
      start_and_widen_previous(pipelines_.k, landed_k_, keys.from(block * kBlockKeys), 0, is_first);
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk < kKeyChunks; ++chunk)
        Gatherer::fill(pipelines_.k, keys.from(block * kBlockKeys), pool, chunk * kConfig.key_chunk_dim);
    }
  }

  template <class Keys, class Values>
  FMHA_DEVICE void gather_values(Values values, PoolMap pool, int column, bool is_first, bool is_last) {
    if constexpr (kWidensLate) {
      start_and_widen_previous(pipelines_.v, landed_v_, values, column, is_first);
      if (is_last) widen<Keys>(landed_k_), widen<Values>(landed_v_);
    } else {
      Gatherer::fill(pipelines_.v, values, pool, column);
    }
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
    RegisterOperand<kQkType, QueryTile::kColumns> Q;
    typename Softmax::Scores acc_S;
    Int8Scores<Frag> int8;
    typename Softmax::Weights P;
    Output acc_O{};  // Left uninitialised, it makes NVRTC 12.8 serialise the wgmmas.

    // The release of Q needs a proxy fence. The first tile has its own, and the others the epilogue's.
    const auto wait_for_Q = [&](WorkTile work) {
      if constexpr (kInt8) int8.load_terms(params_.int8_queries, frag_of(work, warp));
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
    const auto fence_stages = [] {
      if constexpr (kGathers) Gatherer::before_mma();
    };
    const auto start_origins = [&] {
      if constexpr (kInt8) int8.start_origins(acc_S, pipelines_.k.current().terms);
    };
    // It is kLater GEMMs after `start_origins`.
    const auto start_QK = [&]<int kLater = 0>(const KeyTile& keys, int chunk) {
      if constexpr (kInt8 && kConfig.queries_in_registers) {
        int8.template start_products<kLater>(acc_S, Q, keys.view().transposed());
      } else if constexpr (kInt8) {
        int8.template start_products<kLater>(acc_S, Q_view, keys.view().transposed());
      } else if constexpr (kConfig.queries_in_registers) {
        start_mma(acc_S, Q, keys.view().transposed());
      } else {
        start_mma(acc_S, Q_view.template columns<KeyTile::kColumns>(chunk * KeyTile::kColumns),
                  keys.view().transposed(), chunk > 0);
      }
    };
    const auto wait_for_QK = [&] { kInt8 ? int8.finish(acc_S) : wait_for_mma<0>(acc_S); };
    const auto score_map = [&] {
      if constexpr (kInt8) {
        return int8.map(pipelines_.k.current().terms);
      } else {
        return ScoreMap{};
      }
    };
    // A wide head's K block comes in chunks of columns, each of which is refilled as soon as it has been
    // used.
    const auto start_other_chunks = [&](bool exists) {
#pragma unroll
      for (int chunk = 1; chunk < kKeyChunks; ++chunk) {
        if (exists) pipelines_.k.wait_for_next();
        fence_stages();
        start_QK(pipelines_.k.next(), chunk);
        wait_for_mma<1>();
        // If the stage depended on `exists`, ptxas would keep the descriptors in ordinary registers.
        exists ? pipelines_.k.release() : pipelines_.k.advance();
      }
    };
    const auto start_PV_and_QK = [&](bool accumulate, bool exists, auto meanwhile) {
      locate_Q(), start_origins();
      const auto values = pipelines_.values().wait().view();
      fence_stages();
      ping_pong.wait();
      start_mma(acc_O, as_operand(P), values, accumulate);
      start_QK.template operator()<1>(pipelines_.k.current(), 0);
      if constexpr (kKeyChunks == 1) ping_pong.signal_next();
      meanwhile();
      wait_for_mma<1>(acc_O);
      pipelines_.values().release();
      if constexpr (kKeyChunks > 1) start_other_chunks(exists), ping_pong.signal_next();
    };

    WorkTile work = pipelines_.scheduler.receive();
    if (kFeatures.listed && !work.exists()) return;  // A list may be shorter than the grid.
    wait_for_Q(work), locate_Q();
    pipelines_.k.wait(), fence_stages();
    start_origins(), start_QK(pipelines_.k.current(), 0), start_other_chunks(true);
    if constexpr (kConfig.queries_in_registers) ptx::fence_async_proxy_as_warp();
    wait_for_QK();

    while (work.exists()) {
      const auto blocks = blocks_of(work);
      const Span positions = blocks.positions;
      Softmax softmax(frag_of(work, warp), band_of(work), job_.scale_of<kFeatures>(work));
      const auto release_QK = [&](int position) {
        pipelines_.k.release();
        if (position == (kConfig.queries_in_registers ? positions.end - 1 : positions.begin))
          pipeline_q.release();
      };

      // The score map is read from K's stage, which is then released only after the softmax has used it.
      softmax.load_ahead(blocks.at(positions.end - 1));
      if (!kInt8) release_QK(positions.end - 1);
      const auto first = softmax.prepare(blocks.at(positions.end - 1), score_map());
      softmax.add_first(acc_S, first, P, pipelines_.bias.take(warp));
      if (kInt8) release_QK(positions.end - 1);
#pragma unroll 1
      for (int position = positions.end - 2; position >= positions.begin; --position) {
        const Block block = blocks.at(position);
        softmax.load_ahead(block);
        pipelines_.k.wait();
        start_PV_and_QK(position != positions.end - 2, true, [] {});
        const auto prepared = softmax.prepare(block, score_map());
        const auto bias = pipelines_.bias.take(warp);
        wait_for_QK();
        if (!kInt8) release_QK(position);
        softmax.add(acc_S, prepared, P, acc_O, bias);
        if (kInt8) release_QK(position);
      }

      // After the last tile, S is of stale data and unused: ptxas would serialise a conditional wgmma.
      const WorkTile next = pipelines_.scheduler.receive();
      if (next.exists()) wait_for_Q(next), pipelines_.k.wait();
      float normalisers[2];
      const ListedTile* listed = job_.list.tiles + query_tile(work).tile;
      const bool is_split = kFeatures.listed && listed->is_split();
      start_PV_and_QK(positions.size() > 1, next.exists(), [&] {
        is_split ? softmax.store_partial(job_.partials, listed->partial_row_of_query_0())
                 : softmax.finalize(normalisers, job_.lse);
      });
      const OutputStore<kType, kConfig.value_dim, Frag> store(job_, softmax.frag(), first_column(work));
      if (is_split) {
        store.partial(listed->partial_row_of_query_0(), acc_O);
      } else {
        if constexpr (kStagesOutput) {
          staging_of(warp).store(params_.output_map, work.batch, softmax.frag().first_row, work.head, acc_O,
                                 normalisers);
        } else {
          store.normalised(params_.output, acc_O, normalisers);
        }
        store.unscaled(params_.unscaled_output, acc_O, normalisers);
      }
      if constexpr (kConfig.queries_in_registers && !kStagesOutput) ptx::fence_async_proxy_as_warp();
      wait_for_QK();
      work = next;
    }
    wait_for_staging();
  }

  FMHA_DEVICE auto& staging_of(int warp) const {
    using Staging = OutputStaging<kType, greatest(kConfig.staging_columns, swizzle::kSlabColumns)>;
    return reinterpret_cast<Staging*>(shared_.optional + Biases::kBytes)[warp];
  }

  const Params& params_;
  const ForwardJob& job_;
  Storage& shared_;
  Pipelines pipelines_;
  // They trail the pipelines, for `widen`.
  decltype(Pipelines::k) landed_k_;
  decltype(Pipelines::v) landed_v_;
};

}  // namespace fmha
