// From a dot product to a score, the same way in both passes, and back.
#pragma once

#include "attention/softmax/bias.h"
#include "attention/softmax/mods.h"

namespace fmha {

// product * scale - base. In float32 the score is rounded first, as it is where a maximum is sought:
// gradients cancel well only if both passes give a key the very same weight. Next to 16 bits the difference
// is nothing.
template <DType kType>
FMHA_DEVICE float score_minus(float subtrahend, float product, float scale) {
  return kType == DType::kFloat32 ? ptx::mul_rn(product, scale) - subtrahend
                                  : fmaf(product, scale, -subtrahend);
}

// What a backward pass needs to undo the links.
template <DType kType, class Frag>
struct ScoreSlopes {
  // float16 has the precision of `tanh_approx`.
  FragmentA<kType == DType::kFloat32 ? kType : DType::kFloat16, Frag::kColumns> cap;
  ScoreModBlock<kType, Frag> mod;
};

// Turns products into scores, in natural units, where these are more than a multiple of the products: the
// scale, the softcap, ALiBi and the bias, and `score_mod`. Each score is rounded once after the cap, and
// alike in every kernel.
template <DType kType, class Frag>
FMHA_DEVICE void alter_scores(typename Frag::Scores& scores, const Frag& frag, Block block, float scale,
                              const typename Frag::StagedBias& staged, ScoreSlopes<kType, Frag>& kept) {
  constexpr Features kFeatures = Frag::kFeatures;
  if constexpr (kFeatures.softcap) {
    const float inner = scale / frag.extras.softcap;
    scores.for_each([&](float& x, int, int) {
      x = kType == DType::kFloat32 ? tanhf(x * inner) : ptx::tanh_approx(x * inner);
    });
    kept.cap.assign(scores, [](float capped, int) { return fmaf(-capped, capped, 1); });
    scale = frag.extras.softcap;
  }

  // A lead is the key's position less the query's, or the reverse, in the lane's first column. One serves
  // both rows where they are of one head.
  constexpr int kLeads = Frag::kHeads > 1 ? 2 : 1;
  float slopes[kLeads] = {}, leads[kLeads] = {};
  if constexpr (kFeatures.alibi) {
    const int offset = frag.extras.template query_offset<kFeatures>(frag.batch);
#pragma unroll
    for (int half = 0; half < kLeads; ++half) {
      slopes[half] = load_operand(frag.extras.slopes + frag.head_index(half));
      leads[half] = frag.column(block, 0) - frag.row(half) + (Frag::kTransposed ? offset : -offset);
    }
  }
  const auto finish = [&](int half, int slot, float bias) {
    if constexpr (Frag::kFeatures.alibi) {
      const int own = half % kLeads, further = fragment::column(0, slot) - fragment::row(0, half - own);
      bias = fmaf(-slopes[own], fabsf(leads[own] + float(further)), bias);
    }
    float& score = scores.x[fragment::element(half, slot)];
    score = fmaf(score, scale, bias);
  };
  constexpr bool kModScales = kFeatures.mods.score && !kFeatures.alibi && !kFeatures.bias.present;
  if constexpr (kFeatures.bias.stages > 0) {
    scores.for_each(
        [&](float, int half, int slot) { finish(half, slot, staged.get(fragment::element(half, slot))); });
  } else if constexpr (kFeatures.bias.present) {
    BiasBlock<Frag>(frag, block).read(finish);
  } else if constexpr (!kModScales) {
    scores.for_each([&](float, int half, int slot) { finish(half, slot, 0); });
  }
  if constexpr (kFeatures.mods.score) kept.mod.apply(scores, kModScales ? scale : 1, frag, block);
}

// From the gradients of the scores to those of the scaled products, through the links in reverse.
template <DType kType, class Frag>
FMHA_DEVICE void pull_back_scores(typename Frag::Scores& gradients, const Frag& frag, Block block,
                                  const ScoreSlopes<kType, Frag>& kept, bool adds_to_operands) {
  constexpr Features kFeatures = Frag::kFeatures;
  if constexpr (kFeatures.mods.score) kept.mod.pull_back(gradients, frag, block, adds_to_operands);
  if constexpr (kFeatures.bias_gradient) {
    if (adds_to_operands) BiasBlock<Frag>(frag, block).add_gradient(gradients);
  }
  if constexpr (kFeatures.softcap) {
    gradients.for_each(
        [&](float& x, int half, int slot) { x *= kept.cap.get(fragment::element(half, slot)); });
  }
}

}  // namespace fmha
