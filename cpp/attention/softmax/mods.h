// Runs the user's `score_mod` and `mask_mod`; docs/guide/custom-functions.md explains them.
#pragma once

#include "attention/mods/ranges.h"
#include "attention/softmax/score_fragment.h"
#include "tile/global.h"

namespace fmha {

// The generated source defines those that the features name. Each has `at(run, score, batch, head, query,
// key)`, and `kLong` if it is too long to unroll.
template <Features>
struct ScoreMod;
template <Features>
struct ScoreSlope;
template <Features>
struct TableGradients;
template <Features>
struct MaskMod;

// A score whose multiplication by the scale is deferred, to fuse with the function's next operation.
struct Unscaled {
  float product, scale;

  FMHA_DEVICE operator float() const { return ptx::mul_rn(product, scale); }
};

template <class T>
FMHA_DEVICE T evaluated(T x) {
  return x;
}
FMHA_DEVICE float evaluated(Unscaled x) { return x; }

// Evaluates operations on numbers. With 16-bit inputs, `tanh_approx` is precise enough for a score.
template <Features kFeatures, DType kType = DType::kFloat32>
struct OnValues {
  const Tables& tables;
  int batch;

  template <class Op, class... T>
  FMHA_DEVICE auto operator()(Op op, T... operands) const {
    return op(evaluated(operands)...);
  }
  template <class T>
  FMHA_DEVICE float operator()(op::score_tanh exact, T x) const {
    return kType == DType::kFloat32 ? exact(x) : ptx::tanh_approx(x);
  }
  FMHA_DEVICE float operator()(op::mul mul, Unscaled x, float factor) const {
    return mul(x.product, mul(x.scale, factor));
  }
  FMHA_DEVICE float operator()(op::add, Unscaled x, float term) const {
    return fmaf(x.product, x.scale, term);
  }
  FMHA_DEVICE float operator()(op::fma, float a, float b, Unscaled x) const {
    return fmaf(x.product, x.scale, ptx::mul_rn(a, b));
  }
  template <class T, u64 kTable>
  FMHA_DEVICE auto operator()(op::read<T, kTable>, int offset) const {
    const Tables::Table& table = tables.of[kTable];
    const i64 first = i64(table.batches.at<kFeatures.sharing.runs>(batch)) * table.size;
    return op::widened(load_operand(static_cast<const T*>(table.values) + (first + offset)));
  }
};

// The (batch, head, query, key) that the user's function sees for each cell of a block.
template <class Frag>
class ModIndices {
 public:
  FMHA_DEVICE ModIndices(const Frag& frag, int first_column) {
    const int offset = frag.extras.template query_offset<Frag::kFeatures>(frag.batch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      origins_[half] = load_operand(frag.extras.origins + frag.head_index(half));
      rows_[half] = frag.row(half) + origins_[0].shift + (Frag::kTransposed ? 0 : offset);
    }
    column_ = first_column + fragment::column(ptx::lane(), 0) + origins_[0].shift +
              (Frag::kTransposed ? offset : 0);
  }

  template <template <Features> class Function, class Run, class Score = float>
  FMHA_DEVICE auto call(Run&& run, int half, int slot, Score score = 0) const {
    const int row = rows_[half], column = column_ + fragment::column(0, slot);
    return Function<Frag::kFeatures>::at(run, score, origins_[0].batch, origins_[half].head,
                                         Frag::kTransposed ? column : row, Frag::kTransposed ? row : column);
  }

 private:
  Origin origins_[2];
  int rows_[2], column_;
};

// `visible` has a bit for each of a lane's slots, in `columns` columns from `first_column` on.
template <class Frag>
FMHA_DEVICE void apply_mask_mod(u32 (&visible)[2], const Frag& frag, int first_column, int columns) {
  const ModIndices<Frag> indices(frag, first_column);
  const OnValues<Frag::kFeatures> run{frag.extras.tables, frag.batch};
  u32 kept[2] = {};
#pragma unroll 1
  for (int first = 0; first < columns / 4; first += 4) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = first + i / 2;
      kept[i % 2] |= u32(indices.template call<MaskMod>(run, i % 2, slot)) << slot;
    }
  }
  visible[0] &= kept[0], visible[1] &= kept[1];
}

// Whether the mask keeps all of these cells for certain (`low`), and whether it may keep any (`high`).
template <class Frag>
FMHA_DEVICE op::Range<bool> mask_mod_range(const Frag& frag, Span rows, Span columns) {
  constexpr Features kFeatures = Frag::kFeatures;
  const Origin origin = load_operand(frag.extras.origins + frag.head_index(0));
  const int offset = frag.extras.template query_offset<kFeatures>(frag.batch);
  const op::OnRanges<OnValues<Frag::kFeatures>> run{{frag.extras.tables, frag.batch}};
  const auto single = [](int x) { return op::Range<int>{x, x}; };
  // `//` and `%` test a sign, which a range from zero leaves unknown. So the first index is taken separately.
  const auto piece = [&](Span span, int shift, bool is_rest) {
    const int first = span.begin + shift, last = span.end - 1 + shift;
    return is_rest ? op::Range<int>{least(first + 1, last), last} : single(first);
  };
  op::Range<bool> kept{true, false};
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const op::Range<bool> own =
        MaskMod<kFeatures>::at(run, op::Range<float>{}, single(origin.batch), single(origin.head),
                               piece(Frag::kTransposed ? columns : rows, origin.shift + offset, i / 2),
                               piece(Frag::kTransposed ? rows : columns, origin.shift, i % 2));
    kept = {kept.low && own.low, kept.high || own.high};
  }
  return kept;
}

// Applies `score_mod` to a block, and keeps what a backward pass needs. The compiler drops what is unused.
template <DType kType, class Frag>
class ScoreModBlock {
  static constexpr ModFeatures kMods = Frag::kFeatures.mods;
  using Scores = typename Frag::Scores;
  using Run = OnValues<Frag::kFeatures, kType>;

 public:
  // The scores are still to be multiplied by `scale`.
  FMHA_DEVICE void apply(Scores& scores, float scale, const Frag& frag, Block block) {
    const ModIndices<Frag> indices(frag, block.index * Frag::kColumns);
    const Run run{frag.extras.tables, frag.batch};
    if constexpr (kMods.gradient_reads > 0) scores_before_ = scores, scale_ = scale;
    if constexpr (kMods.slope) {
      Scores slopes = scores;
      replace<ScoreSlope>(slopes, scale, indices, run);
      slopes_.assign(slopes);
    }
    replace<ScoreMod>(scores, scale, indices, run);
  }

  // Turns the gradient of the function's result into that of its input score.
  FMHA_DEVICE void pull_back(Scores& gradients, const Frag& frag, Block block, bool adds_to_tables) const {
    if constexpr (kMods.gradient_reads > 0) {
      if (adds_to_tables) add_to_tables(gradients, frag, block);
    }
    if constexpr (kMods.slope) {
      gradients.for_each(
          [&](float& x, int half, int slot) { x = times(x, slopes_.get(fragment::element(half, slot))); });
    }
  }

 private:
  // A rolled loop indexes the scores in local memory, so it works on a copy.
  template <template <Features> class Function>
  static FMHA_DEVICE void replace(Scores& scores, float scale, const ModIndices<Frag>& indices,
                                  const Run& run) {
    const auto replace_one = [&](float& x, int half, int slot) {
      x = indices.template call<Function>(run, half, slot, Unscaled{x, scale});
    };
    if constexpr (Function<Frag::kFeatures>::kLong) {
      Scores copy = scores;
#pragma unroll 1
      for (int slot = 0; slot < Frag::kColumns / 4; ++slot) {
#pragma unroll
        for (int half = 0; half < 2; ++half) replace_one(copy.x[fragment::element(half, slot)], half, slot);
      }
      scores = copy;
    } else {
      scores.for_each(replace_one);
    }
  }

  // A masked cell's gradient is zero, but its slope may be anything, even NaN.
  static FMHA_DEVICE float times(float gradient, float slope) { return gradient == 0 ? 0 : gradient * slope; }

  // Neighbouring cells mostly read the same table entry. So a lane sums until its offset changes, and at the
  // end the warp makes one atomic add if its lanes agree.
  struct RunningSum {
    float* gradient;
    int offset;
    float sum;

    FMHA_DEVICE void flush() const {
      if (sum != 0) ptx::atomic_add<1>(gradient + offset, &sum);
    }
    FMHA_DEVICE void add(int to, float term) {
      if (to != offset) flush(), offset = to, sum = 0;
      sum += term;
    }
    FMHA_DEVICE void finish() {
      const bool agree = !ptx::any_lane(offset != ptx::uniform(offset));
      const float total = warp_sum(sum);
      sum = !agree ? sum : ptx::lane() == 0 ? total : 0;
      flush();
    }
  };

  // It uses the exact tanh: the derivative with respect to a cap is a difference of terms that nearly cancel.
  struct Adding : OnValues<Frag::kFeatures> {
    RunningSum sums[greatest(kMods.gradient_reads, 1)];
    float gradient;

    using OnValues<Frag::kFeatures>::operator();
    template <u64 kRead, u64 kTable, class T>
    FMHA_DEVICE bool operator()(op::add_gradient<kRead, kTable>, int offset, T slope) {
      const Tables::Table& table = this->tables.of[kTable];
      const i64 batch = this->tables.gradient_batches.template at<Frag::kFeatures.sharing.runs>(this->batch);
      sums[kRead].gradient =
          table.gradient + (batch * table.copies + (ptx::block_index() & (table.copies - 1))) * table.size;
      sums[kRead].add(offset, times(gradient, slope));
      return true;
    }
  };

  FMHA_DEVICE void add_to_tables(const Scores gradients, const Frag& frag, Block block) const {
    constexpr int kUnrolled = TableGradients<Frag::kFeatures>::kLong ? 1 : Frag::kColumns / 4;
    const Scores before = scores_before_;
    const ModIndices<Frag> indices(frag, block.index * Frag::kColumns);
    Adding run{{frag.extras.tables, frag.batch}, {}, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll kUnrolled
      for (int slot = 0; slot < Frag::kColumns / 4; ++slot) {
        run.gradient = gradients.at(half, slot);
        indices.template call<TableGradients>(run, half, slot, Unscaled{before.at(half, slot), scale_});
      }
    }
#pragma unroll
    for (RunningSum& sum : run.sums) sum.finish();
  }

  FragmentA<kType, Frag::kColumns> slopes_;
  Scores scores_before_;  // Not rounded to 16 bits: a score may index a table, or be huge.
  float scale_;
};

}  // namespace fmha
