// The forward kernel for a latent cache (MLA) on Hopper; docs/internals/serving-kernels.md explains it.
#pragma once

#include "attention/forward/kv_rows.h"
#include "attention/forward/output.h"
#include "attention/sm90/forward_pipelines.h"
#include "attention/sm90/gather.h"
#include "attention/softmax/softmax.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// A stage holds a block of keys, and so of values. The first consumer computes the scores, and hands P over
// to the second. Each then multiplies it by its half of the values.
template <Sm90LatentConfig kConfig>
class LatentSm90 {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kConsumers = kConfig.kConsumers, kBlockKeys = kConfig.kBlockKeys,
                       kSlice = kConfig.slice_dim(), kTileQueries = consumer_queries(kFeatures),
                       kHeads = kFeatures.packed_gqa_heads;

  using QueryTile = SharedTile<kType, fragment::kWarpgroupRows, kConfig.padded_dim()>;
  using KeyTile = SharedTile<kType, kBlockKeys, kConfig.padded_dim()>;
  using Gatherer = Gather<kType, kConfig.kv, kConfig.reads_once>;
  using Frag = ScoreFragment<kFeatures, kBlockKeys>;
  using Softmax = OnlineSoftmax<kType, Frag>;
  using Weights = typename Softmax::Weights;
  using Output = Accumulator<kSlice>;

  // The consumers' threads have the same rows, so these stay in the order of their registers.
  struct Handover {
    Vector<u32, 4> weights[Weights::kSize / 4][kWarpgroupSize];
    // For O: a block's rescaling or, after the last, the normalisers.
    Vector<float, 2> factors[kWarpgroupSize];
  };

  struct Storage {
    QueryTile queries[1];
    KeyTile keys[kConfig.stages];
    Handover handover[1];
    PipelineBarriers<1> query_barriers, handover_barriers;
    PipelineBarriers<kConfig.stages> key_barriers;
    TileScheduler::Storage scheduler;
  };
  static_assert(sizeof(Storage) == kConfig.shared_bytes());

  // Takes the place of O in the softmax, to catch its factors.
  struct Rescaling {
    float factors[2] = {1, 1};

    FMHA_DEVICE void scale_rows(const float (&by)[2]) { factors[0] = by[0], factors[1] = by[1]; }
  };

 public:
  using Params = Sm90ForwardParams;

  static FMHA_DEVICE void run(const Params& params) {
    Storage& shared = *reinterpret_cast<Storage*>(ptx::dynamic_shared());
    LatentSm90 self(params, shared);
    self.prefetch_likely_block();
    ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();
    run_warp_specialized<kConsumers, Gatherer::registers(kConsumers)>(
        [&] {
          constexpr int kWarps = kConsumers * kWarpgroupWarps;
          shared.query_barriers.init(kWarpgroupWarps);
          shared.handover_barriers.init(kWarpgroupWarps, kWarpgroupWarps);
          shared.key_barriers.init(kWarps, Gatherer::kArrivals);
          shared.scheduler.barriers.init(kWarps + kWarpgroupWarps - 1);
        },
        [&] { self.produce(); },
        [&](int warp) { warp < kWarpgroupWarps ? self.lead(warp) : self.follow(warp - kWarpgroupWarps); },
        [&](int) { self.help(); });
  }

 private:
  FMHA_DEVICE LatentSm90(const Params& params, Storage& shared)
      : params_(params),
        job_(params.job),
        scheduler_(shared.scheduler),
        q_(shared.queries, shared.query_barriers),
        k_(shared.keys, shared.key_barriers),
        handover_(shared.handover, shared.handover_barriers) {}

  FMHA_DEVICE Span queries_of(WorkTile work) const { return job_.queries_of<kFeatures>(work, kTileQueries); }
  FMHA_DEVICE auto blocks_of(WorkTile work) const {
    return job_.blocks_of<kFeatures>(work, kTileQueries, kBlockKeys);
  }
  FMHA_DEVICE Frag frag_of(WorkTile work, int warp) const {
    const Span queries = queries_of(work);
    return {job_.extras, work.batch, work.head * kHeads, queries.begin * kHeads + warp * fragment::kWarpRows,
            queries.end};
  }

  // The previous kernel builds the tile list, and has itself waited for the operands. The memory is idle
  // meanwhile, so each thread block prefetches a block with which tiles start if the examples are alike.
  FMHA_DEVICE void prefetch_likely_block() const {
    constexpr int kBoxRows = kConfig.kv.page_box_rows(kBlockKeys);
    if constexpr (kBoxRows > 0) {
      const int heads = job_.schedule.heads, row = ptx::warp_index() * kBoxRows;
      const int splits = greatest(floor_div(ptx::block_count(), params_.batches * heads), 1);
      const int tile = floor_div(ptx::block_index(), heads), batch = floor_div(tile, splits);
      const WorkTile work{0, ptx::block_index() - tile * heads, batch};
      if (row >= kBlockKeys || batch >= params_.batches) return;
      const Band band = job_.extras.band_of<kFeatures, false>(job_.band, batch);
      const Span blocks = blocks_of_split(blocks_touching(band.seen_by(band.rows - 1), kBlockKeys),
                                          tile - batch * splits, splits);
      const int block = blocks.end - 1 - work.head % job_.group;
      if (block < blocks.begin) return;
      KeyTile::prefetch(
          params_.key, job_.key_batches.of_operand<kFeatures.sharing>(batch),
          params_.kv.pages.of(batch).row_in_pool(block * kBlockKeys + row, kConfig.kv.page_size),
          job_.key_head(work));
    }
  }

  // Calls `then(is_first, is_last)` after each block's copies have started.
  template <class Then>
  FMHA_DEVICE void gather_keys(WorkTile work, Then then) {
    const auto keys = KvRows<kConfig.kv, kFeatures, kConfig.head_dim, kConfig.value_dim>(
                          job_, params_.kv, work, job_.band_of<kFeatures>(work), queries_of(work))
                          .values();
    const PoolMap pool{params_.key, job_.key_batches.of_operand<kFeatures.sharing>(work.batch),
                       job_.key_head(work)};
    const Span blocks = blocks_of(work).positions;
#pragma unroll 1
    for (int block = blocks.end - 1; block >= blocks.begin; --block) {
      keys.from((block - 1) * kBlockKeys).prefetch_pages(kBlockKeys);
      Gatherer::fill(k_, keys.from(block * kBlockKeys), pool);
      then(block == blocks.end - 1, block == blocks.begin);
    }
  }

  FMHA_DEVICE void produce() {
    scheduler_.produce([&](int index) { return job_.tile_at<kFeatures>(index); }, job_.tile_counter,
                       [&](WorkTile work, auto prefetch_next) {
                         gather_keys(work, [&](bool is_first, bool is_last) {
                           if (is_first)
                             load_queries<kFeatures>(q_, params_.query, job_, work, queries_of(work).begin);
                           if (is_last) prefetch_next();
                         });
                       });
    ptx::cp_async_commit_and_wait();
  }

  FMHA_DEVICE void help() {
    for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive())
      gather_keys(work, [](bool, bool) {});
    ptx::cp_async_commit_and_wait();
  }

  FMHA_DEVICE const KeyTile& wait_for_keys() {
    const KeyTile& keys = k_.wait();
    return Gatherer::before_mma(), keys;
  }

  FMHA_DEVICE void lead(int warp) {
    const int thread = warp * kWarpSize + ptx::lane();
    typename Softmax::Scores acc_S{};
    Weights P;
    Output acc_O{};
    for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
      const auto blocks = blocks_of(work);
      Softmax softmax(frag_of(work, warp), job_.band_of<kFeatures>(work), job_.scale_of<kFeatures>(work));
      // A warp with no rows multiplies zeros, on which the tensor cores draw less power.
      const bool has_rows = softmax.frag().first_row < softmax.frag().rows() * kHeads;
      P = {};
      q_.wait();
#pragma unroll 1
      for (int position = blocks.positions.end - 1; position >= blocks.positions.begin; --position) {
        const Block block = blocks.at(position);
        softmax.load_ahead(block);
        start_mma(acc_S, q_.current().view().opaque(), wait_for_keys().view().transposed());
        const auto prepared = softmax.prepare(block);
        Handover& handover = handover_.acquire();
        wait_for_mma<0>(acc_S);
        if (position == blocks.positions.begin) q_.release();
        Rescaling rescaling;
        if (has_rows) softmax.add(acc_S, prepared, P, rescaling);
#pragma unroll
        for (int i = 0; i < Weights::kSize; i += 4)
          handover.weights[i / 4][thread] = {P.x[i], P.x[i + 1], P.x[i + 2], P.x[i + 3]};
        handover.factors[thread] = {rescaling.factors[0], rescaling.factors[1]};
        handover_.commit();
        add_values(acc_O, P, rescaling.factors, 0, position == blocks.positions.end - 1);
      }
      const ListedTile& listed = job_.list.tiles[work.tile];
      float normalisers[2] = {};
      listed.is_split() ? softmax.store_partial(job_.partials, listed.partial_row_of_query_0())
                        : softmax.finalize(normalisers, job_.lse);
      handover_.acquire().factors[thread] = {normalisers[0], normalisers[1]};
      handover_.commit();
      store(work, softmax.frag(), 0, acc_O, normalisers);
    }
  }

  FMHA_DEVICE void follow(int warp) {
    const int thread = warp * kWarpSize + ptx::lane();
    Weights P;
    Output acc_O{};
    const auto take_factors = [&] {
      const Vector<float, 2> factors = handover_.current().factors[thread];
      ptx::sync_warp(), handover_.release();
      return factors;
    };
    for (WorkTile work = scheduler_.receive(); work.exists(); work = scheduler_.receive()) {
      const int blocks = blocks_of(work).positions.size();
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        wait_for_keys();
        const Handover& handover = handover_.wait();
#pragma unroll
        for (int i = 0; i < Weights::kSize; i += 4) {
          const Vector<u32, 4> run = handover.weights[i / 4][thread];
          P.x[i] = run.x[0], P.x[i + 1] = run.x[1], P.x[i + 2] = run.x[2], P.x[i + 3] = run.x[3];
        }
        add_values(acc_O, P, take_factors().x, kSlice, block == 0);
      }
      handover_.wait();
      store(work, frag_of(work, warp), kSlice, acc_O, take_factors().x);
    }
  }

  // A stage is released at once, since there may be room for only two.
  FMHA_DEVICE void add_values(Output& acc_O, const Weights& P, const float (&rescaling)[2], int first_column,
                              bool is_first) {
    if (ptx::any_lane(rescaling[0] != 1 || rescaling[1] != 1)) acc_O.scale_rows(rescaling);
    start_mma(acc_O, P, k_.current().view().template columns<kSlice>(first_column), !is_first);
    wait_for_mma<0>(acc_O);
    k_.release();
  }

  FMHA_DEVICE void store(WorkTile work, const Frag& frag, int first_column, const Output& acc_O,
                         const float (&normalisers)[2]) const {
    if (first_column >= kConfig.value_dim) return;
    const OutputStore<kType, kConfig.value_dim, Frag> to(job_, frag, first_column);
    const ListedTile& listed = job_.list.tiles[work.tile];
    listed.is_split() ? to.partial(listed.partial_row_of_query_0(), acc_O)
                      : to.normalised(params_.output, acc_O, normalisers);
  }

  const Params& params_;
  const ForwardJob& job_;
  TileScheduler scheduler_;
  Pipeline<QueryTile, 1> q_;
  Pipeline<KeyTile, kConfig.stages> k_;
  Pipeline<Handover, 1> handover_;
};

}  // namespace fmha
