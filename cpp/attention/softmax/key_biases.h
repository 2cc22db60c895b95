// Beside other biases, one that varies only along the keys is loaded ahead. It takes so few registers that
// the load can overlap Q K^T.
#pragma once

#include "attention/softmax/score_fragment.h"

namespace fmha {

// Where the keys are the columns, each word is loaded by one lane, and shuffled to those that need it.
template <class Frag>
class KeyBiases {
  static constexpr BiasFeatures kBias = Frag::kFeatures.bias;
  static constexpr bool kByRow = Frag::kTransposed;
  static constexpr int kCount = greatest(kBias.count(), 1), kMostWords = kByRow ? 2 : Frag::kColumns / 4;

  template <int kIndex>
  static constexpr int kPerWord =
      !kByRow && kBias.of[kIndex].dtype != DType::kFloat32 && kBias.of[kIndex].run > 1 ? 2 : 1;

 public:
  template <int kIndex>
  static constexpr bool kHas =
      kCount > 1 && kBias.of[kIndex].by_key && !kBias.of[kIndex].by_query && Frag::kHeads == 1;

  // A lane's own values of a block.
  struct Values {
    u32 words[kCount][kMostWords];

    template <int kIndex>
    FMHA_DEVICE float at(int half, int slot) const {
      constexpr DType kType = kBias.of[kIndex].dtype;
      const u32 word = words[kIndex][kByRow ? half : slot / kPerWord<kIndex>];
      return kType == DType::kFloat32 ? ptx::from_bits(word)
                                      : ptx::unpack<kType>(word, slot % kPerWord<kIndex>);
    }
  };

  FMHA_DEVICE explicit KeyBiases(const Frag& frag) {
    for_each([&]<int kIndex>() {
      const Bias& bias = frag.extras.biases[kIndex];
      rows_[kIndex] = static_cast<const Element<kBias.of[kIndex].dtype>*>(bias.values) +
                      frag.matrix_in(bias.layout, 0) * bias.layout.matrix_size;
    });
  }
  FMHA_DEVICE KeyBiases(const Frag& frag, Block block) : KeyBiases(frag) { load(frag, block); }

  // For a warp that runs ahead of those that load the block. No GEMM hides the load of a tile's first block.
  FMHA_DEVICE void prefetch(const Frag& frag, Block block) const {
    static_assert(!kByRow);
    for_each([&]<int kIndex>() {
      prefetch_run(static_cast<const Element<kBias.of[kIndex].dtype>*>(rows_[kIndex]), frag.columns(),
                   block.index * Frag::kColumns, Frag::kColumns);
    });
  }

  FMHA_DEVICE void load(const Frag& frag, Block block) {
    for_each([&]<int kIndex>() {
      constexpr int kPer = kPerWord<kIndex>;
      using Word = Conditional<kBias.of[kIndex].dtype == DType::kFloat32 || kPer == 2, u32, u16>;
#pragma unroll
      for (int i = 0; i < (kByRow ? 2 : ceil_div(Frag::kColumns / kPer, kWarpSize)); ++i) {
        const u32 word = kByRow ? frag.clamped_row(i)
                                : least(block.index * (Frag::kColumns / kPer) + i * kWarpSize + ptx::lane(),
                                        floor_div(frag.columns(), kPer) - 1);
        loaded_[kIndex][i] = load_operand(static_cast<const Word*>(rows_[kIndex]) + word);
      }
    });
  }

  FMHA_DEVICE Values values() const {
    Values own;
    for_each([&]<int kIndex>() {
      constexpr int kPer = kPerWord<kIndex>;
#pragma unroll
      for (int i = 0; i < kMostWords / kPer; ++i) {
        const int lane = fragment::column(ptx::lane(), i % 8 * kPer) / kPer;
        own.words[kIndex][i] = kByRow ? loaded_[kIndex][i] : ptx::shuffle(loaded_[kIndex][i / 8], lane);
      }
    });
    return own;
  }

 private:
  template <int kIndex = 0, class Visit>
  static FMHA_DEVICE void for_each(Visit visit) {
    if constexpr (kHas<kIndex>) visit.template operator()<kIndex>();
    if constexpr (kIndex + 1 < kCount) for_each<kIndex + 1>(visit);
  }

  const void* rows_[kCount];
  u32 loaded_[kCount][greatest(ceil_div(Frag::kColumns, kWarpSize), 2)];
};

}  // namespace fmha
