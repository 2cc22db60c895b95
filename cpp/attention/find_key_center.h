// Finds what KeyCenter reads. Any center gives the same gradient but for rounding: a near one removes that,
// and a far one would multiply it. So it is zero unless the sample shows a common part.
#pragma once

#include "core/key_center.h"
#include "core/operand.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

template <KeyCenterConfig kConfig>
class FindKeyCenter {
  static constexpr DType kType = kConfig.dtype;
  using Value = Element<kType>;
  static constexpr int kDim = kConfig.head_dim, kLanes = kConfig.row_lanes, kChunks = kConfig.chunks();
  static constexpr int kColumns = KeyCenterConfig::kLaneColumns, kInFlight = KeyCenterConfig::kRowsInFlight;
  static constexpr int kRun = access_bytes(kDim * sizeof(Value)) / sizeof(Value);
  static constexpr int kRowsAtOnce = kConfig.warps * kWarpSize / kLanes;

  // Over some of the sampled keys, of which a lane has kColumns columns.
  struct Totals {
    float sums[kColumns], count, squares, least_square;

    FMHA_DEVICE void add(const Totals& other) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums[i] += other.sums[i];
      count += other.count, squares += other.squares, least_square = fminf(least_square, other.least_square);
    }
    FMHA_DEVICE Totals of_lane(int lane_xor) const {
      Totals other{{},
                   ptx::exchange(count, lane_xor),
                   ptx::exchange(squares, lane_xor),
                   ptx::exchange(least_square, lane_xor)};
#pragma unroll
      for (int i = 0; i < kColumns; ++i) other.sums[i] = ptx::exchange(sums[i], lane_xor);
      return other;
    }
  };
  static_assert(sizeof(Totals) == KeyCenterConfig::kLaneFloats * sizeof(float));

 public:
  using Params = KeyCenterParams;

  static FMHA_DEVICE void run(const Params& params) {
    const u32 head = u32(ptx::block_index()) / kChunks;  // It counts through the batch.
    Totals totals = own_totals(params, head);
#pragma unroll
    for (int distance = kLanes; distance < kWarpSize; distance *= 2) totals.add(totals.of_lane(distance));
    Totals* of_warps = reinterpret_cast<Totals*>(ptx::dynamic_shared()) + ptx::lane() % kLanes;
    const int own_warp = ptx::warp_index();
    if (ptx::lane() < kLanes) of_warps[own_warp * kLanes] = totals;
    ptx::sync_block();
    if (own_warp > 0) return;
#pragma unroll
    for (int warp = 1; warp < kConfig.warps; ++warp) totals.add(of_warps[warp * kLanes]);

    const float factor = factor_of(totals);
    Value* center = static_cast<Value*>(params.centers) + i64(head) * kDim;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (ptx::lane() < kLanes && column(i) < kDim)
        center[column(i)] = rounded(factor == 0 ? 0 : totals.sums[i] * factor);
    }
  }

 private:
  static FMHA_DEVICE int column(int i) {
    return u32(ptx::block_index()) % kChunks * kLanes * kColumns +
           (i / kRun * kLanes + ptx::lane() % kLanes) * kRun + i % kRun;
  }

  static FMHA_DEVICE float squared_norm(const float (&x)[kColumns]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sum += x[i] * x[i];
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) sum += ptx::exchange(sum, distance);
    return sum;
  }

  static FMHA_DEVICE int sampled_key(const Params& params, u32 head, int sample) {
    if (sample >= params.sample_count) return -1;
    if (params.samples) return load_operand(params.samples + i64(head) * params.sample_count + sample);
    return sample + 1 < params.sample_count ? sample * params.step : params.last;
  }

  static FMHA_DEVICE Totals own_totals(const Params& params, u32 head) {
    const u32 heads = params.extents.heads;
    const GlobalRows<const Value, kDim> keys(params.key, params.extents, head / heads, 0, head % heads);
    Totals totals{.least_square = ptx::infinity()};
#pragma unroll 1
    for (int first = 0; first < params.sample_count; first += kInFlight * kRowsAtOnce) {
      Vector<Value, kRun> runs[kInFlight][kColumns / kRun] = {};
      bool exists[kInFlight];
#pragma unroll
      for (int row = 0; row < kInFlight; ++row) {
        const int key = sampled_key(params, head, first + row * kRowsAtOnce + ptx::thread_index() / kLanes);
        exists[row] = key >= 0 && keys.has(key);
#pragma unroll
        for (int i = 0; i < kColumns; i += kRun) {
          if (exists[row] && column(i) < kDim)
            runs[row][i / kRun] =
                load_operand(reinterpret_cast<const Vector<Value, kRun>*>(keys.at(key) + column(i)));
        }
      }
#pragma unroll
      for (int row = 0; row < kInFlight; ++row) {
        Totals one{.count = 1};
#pragma unroll
        for (int i = 0; i < kColumns; i += kRun) read_floats<kType, kRun>(one.sums + i, &runs[row][i / kRun]);
        one.squares = one.least_square = squared_norm(one.sums);
        if (exists[row] && one.squares < ptx::infinity()) totals.add(one);
      }
    }
    return totals;
  }

  // What the sums are multiplied by.
  static FMHA_DEVICE float factor_of(const Totals& totals) {
    const float share = 1 / fmaxf(totals.count, 1), common = squared_norm(totals.sums) * share * share;
    // To be worth one more rounding of the keys, it must be twice what chance gives, and 1/4 of the spread.
    const float spread = totals.squares * share - common, freedom = fminf(fmaxf(totals.count - 1, 1), 64);
    if (!(common * freedom > 4 * fmaxf(spread, 0))) return 0;
    // A row may see only the smallest key, so the center is never more than four times that.
    return share * fminf(4 * sqrtf(totals.least_square / common), 1);
  }

  static FMHA_DEVICE Value rounded(float x) {
    if constexpr (kType == DType::kFloat32) {
      return x;
    } else {
      return Value(ptx::pack<kType>(x, 0));
    }
  }
};

}  // namespace fmha
