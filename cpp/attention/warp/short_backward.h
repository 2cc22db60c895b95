// The whole backward pass of a short problem in one kernel; docs/internals/warp-kernels.md explains it.
#pragma once

#include "attention/softmax/row_sums.h"
#include "attention/warp/config.h"
#include "tile/warp_mma.h"

namespace fmha {

// A thread block takes one key head of one or more examples, and in each step one query head. First a warp
// takes 16 queries, for P, dS and dQ. Then it takes 16 keys, for dK and dV, with P and dS from shared memory.
template <WarpShortConfig kConfig>
class ShortBackwardWarp {
  static constexpr DType kType = kConfig.dtype;
  static constexpr Atom kAtom = kConfig.atom;
  static constexpr Features kFeatures = kConfig.features;
  static constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kThreads = kConfig.threads();
  static constexpr int kHeadDim = kConfig.head_dim, kValueDim = kConfig.value_dim;
  static constexpr int kQkColumns = round_up(kHeadDim, 16), kVdoColumns = round_up(kValueDim, 16);
  static constexpr bool kGrouped = kConfig.grouped, kSumsBias = kConfig.sums_bias_gradient;

  using Frag = ScoreFragment<kFeatures, kKeys>;
  using Scores = typename Frag::Scores;
  using Rounded = FragmentA<kType, kKeys>;
  using SoftmaxGrad = SoftmaxGradient<kType, Frag>;
  using QueryTile = StagedTile<kType, kQueries>;
  using KeyTile = StagedTile<kType, kKeys>;

 public:
  using Params = WarpShortParams;

  static FMHA_DEVICE void run(const Params& params) { ShortBackwardWarp(params).mainloop(); }

 private:
  template <WarpShortConfig::Tile kTile>
  static FMHA_DEVICE char* shared() {
    constexpr int kOffset = kConfig.offset_of(kTile);
    return ptx::dynamic_shared() + kOffset;
  }

  FMHA_DEVICE explicit ShortBackwardWarp(const Params& params)
      : params_(params),
        job_(params.job),
        key_head_(u32(ptx::block_index()) % job_.key_heads),
        first_row_(kThreads > kWarpSize ? ptx::warp_index() * fragment::kWarpRows : 0) {}

  FMHA_DEVICE void mainloop() {
    const int index = floor_div(ptx::block_index(), job_.key_heads);
    if constexpr (kSumsBias) {
      const int first = index * params_.examples, end = least(first + params_.examples, params_.batches);
#pragma unroll 1
      for (int rank = first; rank < end; ++rank) {
        const int batch = example_of(rank);
        take_example(batch);
        if (rank + 1 == end || !share_bias_gradients(batch, example_of(rank + 1))) add_bias_sums(batch);
        ptx::sync_block();
      }
    } else {
      take_example(index);
    }
  }

  // An order in which examples that share the first bias's gradient are consecutive.
  FMHA_DEVICE int example_of(u32 rank) const {
    if constexpr (kFeatures.sharing.runs == 0) return rank;
    constexpr int kFirst = kConfig.first_bias_gradient();
    const auto [repeats, size] = job_.extras.biases[kFirst].gradient_layout.batches.runs[0];
    const u32 sharers = params_.batches / size, among = rank % sharers;
    return (among / repeats * size + rank / sharers) * repeats + among % repeats;
  }
  // The layout of a gradient that is not wanted maps all examples alike.
  FMHA_DEVICE bool share_bias_gradients(int batch, int other) const {
    constexpr int kBiases = kFeatures.bias.count(), kRuns = kFeatures.sharing.runs;
    bool same = true;
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      const BatchMap& batches = job_.extras.biases[i].gradient_layout.batches;
      same &= batches.at<kRuns>(batch) == batches.at<kRuns>(other);
    }
    return same;
  }
  // With no slopes, pulling back only adds to the biases' gradients.
  FMHA_DEVICE void add_bias_sums(int batch) {
    if (has_queries())
      pull_back_scores<kType>(bias_sums_, Frag{job_.extras, batch, key_head_, first_row_}, {}, {}, true);
    bias_sums_ = {};
  }

  FMHA_DEVICE bool has_queries() const { return kQueries >= kKeys || first_row_ < kQueries; }
  FMHA_DEVICE bool has_keys() const { return kKeys >= kQueries || first_row_ < kKeys; }

  // Rows past the length load as zeros.
  template <int kDim, class Tile>
  FMHA_DEVICE void load(Tile tile, const void* array, const Extents& extents, const BatchMap& batches,
                        int batch, int head, int length) const {
    const GlobalRows<const Element<kType>, kDim> rows(array, extents,
                                                      batches.of_operand<kFeatures.sharing>(batch), 0, head);
    tile.template load<kThreads, round_up(kDim, 16)>(rows.shortened(extents.rows - length), 0);
  }

  FMHA_DEVICE void take_example(int batch) {
    const Band band = job_.extras.band_of<kFeatures, false>(job_.band, batch);
    const float scale = job_.extras.scale_of<kFeatures>(batch, job_.scale);
    const SideExtents &queries = params_.query_extents, &keys = params_.key_extents;
    load<kHeadDim>(K_, params_.key, keys.qk, job_.streamed_batches.qk, batch, key_head_, band.columns);
    load<kValueDim>(V_, params_.value, keys.vdo, job_.streamed_batches.vdo, batch, key_head_, band.columns);

    Accumulator<kQkColumns> acc_dK[1] = {};
    Accumulator<kVdoColumns> acc_dV[1] = {};
    const int group = kGrouped ? job_.group : 1;
#pragma unroll 1
    for (int gqa_head = 0; gqa_head < group; ++gqa_head) {
      const int head = key_head_ * group + gqa_head;
      if (gqa_head > 0) ptx::sync_block();
      load<kHeadDim>(Q_, params_.query, queries.qk, job_.stationary_batches.qk, batch, head, band.rows);
      load<kValueDim>(dO_, params_.output_gradient, queries.vdo, job_.stationary_batches.vdo, batch, head,
                      band.rows);
      const Frag frag{job_.extras, batch, head, first_row_};
      const Row rows[] = {row_of(frag, 0), row_of(frag, 1)};
      if constexpr (ptx::kInstructionSet >= 80) ptx::cp_async_commit_and_wait();
      ptx::sync_block();
      if (has_queries()) take_queries(frag, rows, band, scale);
      ptx::sync_block();
      if (!has_keys()) continue;
      // Without GQA, dV leaves its registers to dK.
      warp_mma<kAtom, kQueries>(acc_dV, P_.from(0, first_row_).rebased().transposed(), dO_);
      if (gqa_head + 1 == group)
        store_keys<kValueDim>(job_.value_gradient, batch, acc_dV[0], value_gradient_scale<kFeatures>(job_));
      warp_mma<kAtom, kQueries>(acc_dK, dS_.from(0, first_row_).rebased().transposed(), Q_);
      if (gqa_head + 1 == group) store_keys<kHeadDim>(params_.key_gradient, batch, acc_dK[0], scale);
    }
  }

  template <int kDim, int kColumns>
  FMHA_DEVICE void store_keys(void* array, int batch, const Accumulator<kColumns>& acc, float scale) const {
    const GlobalRows<Element<kType>, kDim> rows(array, params_.key_gradient_extents, batch, first_row_,
                                                key_head_);
    store<kType>(rows, 0, acc, {scale, scale});
  }

  struct Row {
    float lse, lse_gradient, sink_weight;
  };

  FMHA_DEVICE Row row_of(const Frag& frag, int half) const {
    const Extras& extras = job_.extras;
    const i64 index = extras.query_index(frag.batch, frag.clamped_row(half), frag.first_head);
    Row row{load_operand(job_.lse + index), job_.lse_gradient ? load_operand(job_.lse_gradient + index) : 0};
    if constexpr (kFeatures.sinks) {
      const float sink = load_operand(extras.sinks + frag.head_index(half));
      row.sink_weight = ptx::exp2((sink - row.lse - load_operand(extras.lse_lo + index)) * kLog2E);
    }
    return row;
  }

  FMHA_DEVICE void take_queries(const Frag& frag, const Row (&rows)[2], const Band& band, float scale) {
    Scores acc_S[1] = {}, acc_dP[1] = {};
    const Block block =
        job_.extras.blocks_of<kFeatures>(band, frag.batch, frag.first_head, 0, kQueries, kKeys).at(0);
    SoftmaxGrad softmax_grad(job_, frag, block, scale);
    warp_mma<kAtom, kQkColumns>(acc_S, Q_.from(first_row_, 0).rebased(), K_.transposed());
    const float lse[] = {lse_in_base_2(rows[0].lse), lse_in_base_2(rows[1].lse)};
    softmax_grad.recompute_P(
        acc_S[0], [&](int half, int) { return lse[half]; },
        WarpMask<Frag>(band, {first_row_, first_row_ + fragment::kWarpRows}),
        ptx::any_lane(is_large_lse(rows[0].lse) || is_large_lse(rows[1].lse)));

    warp_mma<kAtom, kVdoColumns>(acc_dP, dO_.from(first_row_, 0).rebased(), V_.transposed());
    float delta[2];
    find_delta(delta, softmax_grad, acc_dP[0], acc_S[0], rows);
    softmax_grad.compute_dS(acc_dP[0], acc_S[0], [&](int half, int) { return delta[half]; }, !kSumsBias);
    if constexpr (kSumsBias)
      bias_sums_.for_each([&](float& sum, int half, int slot) { sum += acc_dP[0].at(half, slot); });
    Rounded P, dS[1];
    P.assign(acc_S[0]), dS[0].assign(acc_dP[0]);
    store_fragment(P_.from(first_row_, 0).rebased(), P);
    store_fragment(dS_.from(first_row_, 0).rebased(), dS[0]);
    store_dQ(frag, acc_dP[0], dS, scale);
  }

  // A part common to the keys would amplify the error of rounding dS to 16 bits, so that error is multiplied
  // by K too. The columns are computed in pieces, since with GQA dK and dV are in registers meanwhile.
  FMHA_DEVICE void store_dQ(const Frag& frag, Scores exact, const Rounded (&dS)[1], float scale) const {
    constexpr int kColumns = least(kQkColumns, kAtom == Atom::kFma ? 32 : KeyTile::kSlabColumns);
    constexpr bool kRounds = kType != DType::kFloat32;
    Rounded dS_lo[1];
    exact.for_each([&](float& x, int half, int slot) { x -= dS[0].get(fragment::element(half, slot)); });
    dS_lo[0].assign(exact);
    DsRowSums<kType, Frag> row_sums;
    if constexpr (kFeatures.centers_keys) row_sums.add_rounded(dS[0]);
    if constexpr (kFeatures.centers_keys && kRounds) row_sums.add_rounded(dS_lo[0]);
#pragma unroll
    for (int first = 0; first < kQkColumns; first += kColumns) {
      // The last piece may read unwritten columns; their sums are not stored.
      Accumulator<kColumns> acc_dQ[1] = {};
      if constexpr (kRounds) warp_mma<kAtom>(acc_dQ, dS_lo, K_.from(0, first));
      warp_mma<kAtom>(acc_dQ, dS, K_.from(0, first));
      if constexpr (kFeatures.centers_keys)
        row_sums.remove_center(KeyCenter<kType, kHeadDim>(job_, frag.batch, key_head_), acc_dQ[0], first);
      store_gradient<kType, Pass{.query_gradient = true}, kHeadDim>(
          job_.qk_gradient, job_, {0, frag.first_head, frag.batch}, first_row_, first, acc_dQ[0], scale);
    }
  }

  // delta = sum(P * dP) - dLSE. The weights sum to 1 only as nearly as the LSE is rounded, and dividing by
  // their sum keeps that error out of the row's sum of dS.
  static FMHA_DEVICE void find_delta(float (&delta)[2], const SoftmaxGrad& softmax_grad, Scores dP, Scores P,
                                     const Row (&rows)[2]) {
    float weights[2] = {}, products[2] = {};
    P.for_each([&](float x, int half, int) { weights[half] += x; });
    softmax_grad.pull_back_softmax(dP, P, [](int, int) { return 0.f; });
    dP.for_each([&](float x, int half, int) { products[half] += x; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float weight = quad_sum(weights[half]), product = quad_sum(products[half]);
      delta[half] = weight == 0 ? 0 : product / (weight + rows[half].sink_weight) - rows[half].lse_gradient;
    }
  }

  const Params& params_;
  const BackwardJob& job_;
  int key_head_, first_row_;
  QueryTile Q_{shared<WarpShortConfig::kQ>()}, dO_{shared<WarpShortConfig::kDo>()};
  KeyTile K_{shared<WarpShortConfig::kK>()}, V_{shared<WarpShortConfig::kV>()};
  QueryTile P_{shared<WarpShortConfig::kP>()}, dS_{shared<WarpShortConfig::kDs>()};
  Scores bias_sums_ = {};
};

}  // namespace fmha
