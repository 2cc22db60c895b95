// Reads a block of the biases, and adds to their gradients. Broadcast axes are not expanded in either.
#pragma once

#include "attention/softmax/key_biases.h"
#include "tile/store.h"

namespace fmha {

template <class Frag, int kIndex>
class BiasBlock {
  static constexpr BiasFormat kFormat = Frag::kFeatures.bias.of[kIndex];
  static constexpr bool kTransposed = Frag::kTransposed;
  static constexpr bool kByRow = kTransposed ? kFormat.by_key : kFormat.by_query,
                        kByColumn = kTransposed ? kFormat.by_query : kFormat.by_key;
  static constexpr int kSlots = Frag::kColumns / 4, kRun = kTransposed ? 1 : kFormat.run;
  using Value = Element<kFormat.dtype>;

 public:
  FMHA_DEVICE BiasBlock(const Frag& frag, Block block)
      : frag_(frag),
        first_column_(block.index * Frag::kColumns),
        columns_left_(frag.columns() - first_column_) {}

  // Calls `use(half, slot, bias)` for each of the lane's cells.
  template <class Use>
  FMHA_DEVICE void read(Use use) const {
    const Value* bias = static_cast<const Value*>(array().values);
    if constexpr (kRun == 8) {
      read_wide(bias, use);
    } else {
      const int own = fragment::column(ptx::lane(), 0);
      const Value* lines[] = {bias + offset(0, own), bias + offset(1, own)};
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += kRun) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int column = fragment::column(0, slot);
          Vector<Value, kRun> run = {};
          if (!kByColumn || column < columns_left_ - own)
            run = load_operand(reinterpret_cast<const Vector<Value, kRun>*>(lines[half] + along(column)));
          float values[kRun];
          read_floats<kFormat.dtype, kRun>(values, &run);
#pragma unroll
          for (int i = 0; i < kRun; ++i) use(half, slot + i, values[i]);
        }
      }
    }
  }

  // Masked cells must hold zeros.
  FMHA_DEVICE void add_gradient(const typename Frag::Scores& gradients) const {
    constexpr int kAdded = kRun > 1 && ptx::kInstructionSet >= 90 ? 2 : 1;
    const int own = fragment::column(ptx::lane(), 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* line = array().gradient + offset(array().gradient_layout, half, own);
      const int columns = frag_.row(half) < frag_.rows() ? columns_left_ - own : 0;
      float sum = 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += kAdded) {
        const int column = fragment::column(0, slot);
        const float* values = gradients.x + fragment::element(half, slot);
        if (kByColumn && column < columns) ptx::atomic_add<kAdded>(line + along(column), values);
        sum += *values;
      }
      if (!kByColumn && columns > 0) ptx::atomic_add<1>(line, &sum);
    }
  }

 private:
  FMHA_DEVICE const Bias& array() const { return frag_.extras.biases[kIndex]; }

  FMHA_DEVICE i64 along(int columns) const {
    return !kByColumn ? 0 : kTransposed ? i64(columns) * array().layout.query_stride : columns;
  }

  FMHA_DEVICE i64 offset(int half, int column) const { return offset(array().layout, half, column); }
  FMHA_DEVICE i64 offset(const PairLayout& layout, int half, int column) const {
    const i64 row = kByRow ? frag_.clamped_row(half) : 0;
    return frag_.matrix_in(layout, half) * layout.matrix_size +
           (kTransposed ? row : row * layout.query_stride) + along(first_column_ + column);
  }

  // A load costs a clock for each row that it touches, so lanes load 16 bytes each, and then shuffle.
  template <class Use>
  FMHA_DEVICE void read_wide(const Value* bias, Use use) const {
    constexpr int kLoads = ceil_div(Frag::kColumns, 32);
    const int own = ptx::lane() % 4 * 8;
    Vector<u32, 4> runs[kLoads][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const int column = i / 2 * 32, half = i % 2;
      if (column < columns_left_ - own)
        runs[i / 2][half] =
            load_operand(reinterpret_cast<const Vector<u32, 4>*>(bias + offset(half, own) + column));
    }
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      Vector<u32, 4>& run = runs[i / 2][i % 2];
      transpose_among_four_lanes(run.x);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (i / 2 * 8 + j < kSlots)
          use(i % 2, i / 2 * 8 + j, ptx::unpack<kFormat.dtype>(run.x[j / 2], j % 2));
      }
    }
  }

  const Frag& frag_;
  int first_column_, columns_left_;
};

// A block of the sum of the biases. They are added in their order whichever way each is read, so that every
// kernel rounds the sum alike.
template <class Frag>
class BiasSum {
  static constexpr BiasFeatures kBias = Frag::kFeatures.bias;
  static constexpr int kCount = kBias.count();
  using KeyValues = typename KeyBiases<Frag>::Values;

 public:
  // Calls `use(half, slot, sum)` for each of the lane's cells.
  template <class Use>
  static FMHA_DEVICE void read(const Frag& frag, Block block, const KeyValues& of_keys,
                               const typename Frag::StagedBias& staged, Use use) {
    typename Frag::Scores sums;
    add_from<0>(sums, frag, block, of_keys, staged, use);
  }

  // Masked cells must hold zeros.
  template <int kIndex = 0>
  static FMHA_DEVICE void add_gradients(const Frag& frag, Block block, const typename Frag::Scores& dS) {
    if constexpr (kIndex < kCount) {
      if constexpr (kBias.of[kIndex].gradient) BiasBlock<Frag, kIndex>(frag, block).add_gradient(dS);
      add_gradients<kIndex + 1>(frag, block, dS);
    }
  }

 private:
  template <int kIndex, class Use>
  static FMHA_DEVICE void add_from(typename Frag::Scores& sums, const Frag& frag, Block block,
                                   const KeyValues& of_keys, const typename Frag::StagedBias& staged,
                                   Use use) {
    const auto add = [&](int half, int slot, float bias) {
      float& sum = sums.x[fragment::element(half, slot)];
      sum = kIndex == 0 ? bias : sum + bias;
      if constexpr (kIndex == kCount - 1) use(half, slot, sum);
    };
    if constexpr (kBias.stages > 0 && kIndex == kBias.stageable()) {
      sums.for_each(
          [&](float&, int half, int slot) { add(half, slot, staged.get(fragment::element(half, slot))); });
    } else if constexpr (KeyBiases<Frag>::template kHas<kIndex>) {
      sums.for_each(
          [&](float&, int half, int slot) { add(half, slot, of_keys.template at<kIndex>(half, slot)); });
    } else {
      BiasBlock<Frag, kIndex>(frag, block).read(add);
    }
    if constexpr (kIndex + 1 < kCount) add_from<kIndex + 1>(sums, frag, block, of_keys, staged, use);
  }
};

}  // namespace fmha
