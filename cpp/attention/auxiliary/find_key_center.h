// Estimates the center (mean) of each head's keys from a sample, and flags heads that need the shift pass
// too. A good center removes rounding errors and a bad one would amplify them, so in doubt it is zero.
#pragma once

#include "attention/params/key_center.h"
#include "base/operand.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

template <KeyCenterConfig kConfig>
class FindKeyCenter {
  static constexpr DType kType = kConfig.dtype;
  using Value = Element<kType>;
  static constexpr int kDim = kConfig.head_dim, kLanes = kConfig.row_lanes;
  static constexpr int kColumns = KeyCenterConfig::kLaneColumns, kInFlight = KeyCenterConfig::kGroupsInFlight;
  static constexpr int kRun = access_bytes(kDim * sizeof(Value)) / sizeof(Value);
  static constexpr int kRowsAtOnce = kConfig.warps * kWarpSize / kLanes;

  // A common component is large at this many times the keys' spread. Few heads of trained models reach it.
  static constexpr float kLarge = 5;
  // A row may see only the smallest key, which would lose its digits to a center more times its size.
  static constexpr float kMostOverSmallest = 16;

  struct Columns {
    float x[kColumns];
  };

  // In whole words, which need no unpacking until they are used.
  using Word = Element<kRun * sizeof(Value) >= 4 ? DType::kFloat32 : kType>;
  using Run = Vector<Word, kRun * sizeof(Value) / sizeof(Word)>;

  struct Stored {
    Run runs[kColumns / kRun];
  };

  struct Totals {
    Columns sums;
    float count, squares, pairs, alike_pairs;

    FMHA_DEVICE void add(const Totals& other) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums.x[i] += other.sums.x[i];
      count += other.count, squares += other.squares, pairs += other.pairs, alike_pairs += other.alike_pairs;
    }
  };

  struct Smallest {
    float square;

    FMHA_DEVICE void add(Smallest other) { square = fminf(square, other.square); }
  };

 public:
  using Params = KeyCenterParams;

  static FMHA_DEVICE void run(const Params& params) {
    bool flagged = false;
#pragma unroll 1
    for (int first = 0; first < kDim; first += kLanes * kColumns)
      flagged |= FindKeyCenter(params, first).find();
    if (ptx::thread_index() == 0) params.flags[ptx::block_index()] = flagged;
  }

 private:
  FMHA_DEVICE FindKeyCenter(const Params& params, int first_column)
      : params_(params),
        keys_(params.key, params.extents, ptx::block_index() / params.heads, 0,
              ptx::block_index() % params.heads),
        first_column_(first_column) {}

  // Stores the center, and returns whether the common component is large.
  FMHA_DEVICE bool find() const {
    const Totals totals = over_block(sample());
    const float share = 1 / fmaxf(totals.count, 1), freedom = fminf(totals.count - 1, 64);
    Columns mean = totals.sums;
#pragma unroll
    for (float& x : mean.x) x *= share;
    const float common = square_of(mean), spread = fmaxf(totals.squares * share - common, 0);
    // Comparing neighbours also finds a component that only one document has, or that drifts with position.
    const bool large =
        (freedom > 0 && common > kLarge * kLarge * spread) || 16 * totals.alike_pairs > totals.pairs;
    // To be worth rounding the keys again, the mean must be twice its standard error and 1/4 of the spread.
    float factor = freedom > 0 && common * freedom > 4 * spread;
    if (large && factor > 0)
      factor = fminf(kMostOverSmallest * sqrtf(over_block(smallest()).square / common), 1);
    Value* center = static_cast<Value*>(params_.centers) + i64(ptx::block_index()) * kDim;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (ptx::thread_index() < kLanes && column(i) < kDim)
        center[column(i)] = rounded(factor > 0 ? mean.x[i] * factor : 0);
    }
    return large;
  }

  FMHA_DEVICE Totals sample() const {
    Totals totals{};
#pragma unroll 1
    for (int first = 0; first < params_.groups; first += kInFlight * kRowsAtOnce) {
      Stored ends[kInFlight][2];  // Nothing may use one before all the loads have started.
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int group = least(first + i * kRowsAtOnce + ptx::thread_index() / kLanes, params_.groups);
        int low = group * params_.group_size, high = least(low + params_.group_size, params_.reach) - 1;
        while (low <= high && !is_seen(low)) ++low;
        while (low < high && !is_seen(high)) --high;
        ends[i][0] = load(low, low <= high), ends[i][1] = load(high, low < high);
      }
#pragma unroll
      for (const auto& pair : ends) {
        const Columns a = widened(pair[0]), b = widened(pair[1]);
        Columns step;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) step.x[i] = a.x[i] - b.x[i];
        const float of_a = square_of(a), of_b = square_of(b), of_step = square_of(step);
        const bool paired = counts(of_a) && counts(of_b), alike = of_a + of_b > kLarge * kLarge * of_step;
        if (counts(of_a)) totals.add({a, 1, of_a, 0, 0});
        if (counts(of_b)) totals.add({b, 1, of_b, float(paired), float(paired && alike)});
      }
    }
    return totals;
  }

  // Over all the visible keys, not a sample.
  FMHA_DEVICE Smallest smallest() const {
    Smallest found{ptx::infinity()};
#pragma unroll 4
    for (int first = 0; first < params_.reach; first += kRowsAtOnce) {
      const int key = first + ptx::thread_index() / kLanes;
      const float square = square_of(widened(load(key, key < params_.reach && is_seen(key))));
      if (counts(square)) found.add({square});
    }
    return found;
  }

  // A block-wide reduction among the lanes that hold the same columns. Each gets the result.
  template <class T>
  static FMHA_DEVICE T over_block(T own) {
    using Floats = float[sizeof(T) / sizeof(float)];
    static_assert(sizeof(T) <= KeyCenterConfig::kLaneFloats * sizeof(float));
#pragma unroll
    for (int distance = kLanes; distance < kWarpSize; distance *= 2) {
      T other = own;
#pragma unroll
      for (float& x : reinterpret_cast<Floats&>(other)) x = ptx::shuffle_xor(x, distance);
      own.add(other);
    }
    T* of_warps = reinterpret_cast<T*>(ptx::dynamic_shared()) + ptx::lane() % kLanes;
    const int warp = ptx::warp_index();
    if (ptx::lane() < kLanes) of_warps[warp * kLanes] = own;
    ptx::sync_block();
    own = of_warps[0];
#pragma unroll
    for (int other = 1; other < kConfig.warps; ++other) own.add(of_warps[other * kLanes]);
    ptx::sync_block();
    return own;
  }

  // A key of zeros is padding, or one that was not loaded. It loses no digits to any center.
  static FMHA_DEVICE bool counts(float square) { return square > 0 && square < ptx::infinity(); }

  FMHA_DEVICE bool is_seen(int key) const {
    return !params_.seen || params_.seen[i64(ptx::block_index()) * params_.extents.rows + key];
  }

  FMHA_DEVICE int column(int i) const {
    return first_column_ + (i / kRun * kLanes + ptx::lane() % kLanes) * kRun + i % kRun;
  }

  FMHA_DEVICE Stored load(int key, bool exists) const {
    Stored found = {};
#pragma unroll
    for (int i = 0; i < kColumns; i += kRun) {
      if (exists && column(i) < kDim)
        found.runs[i / kRun] = load_operand(reinterpret_cast<const Run*>(keys_.at(key) + column(i)));
    }
    return found;
  }

  static FMHA_DEVICE Columns widened(const Stored& stored) {
    Columns found;
#pragma unroll
    for (int i = 0; i < kColumns; i += kRun) read_floats<kType, kRun>(found.x + i, stored.runs + i / kRun);
    return found;
  }

  // The squared norm, over the lanes of a row.
  static FMHA_DEVICE float square_of(const Columns& row) {
    float sum = 0;
#pragma unroll
    for (const float x : row.x) sum += x * x;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) sum += ptx::shuffle_xor(sum, distance);
    return sum;
  }

  static FMHA_DEVICE Value rounded(float x) {
    if constexpr (kType == DType::kFloat32) {
      return x;
    } else {
      return Value(ptx::pack<kType>(x, 0));
    }
  }

  const Params& params_;
  GlobalRows<const Value, kDim> keys_;
  int first_column_;
};

}  // namespace fmha
