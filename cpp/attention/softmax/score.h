// From Q K^T to scores, computed alike in the forward and backward kernels, and its pullback.
#pragma once

#include "attention/softmax/bias.h"
#include "attention/softmax/mods.h"

namespace fmha {

// product * scale - offset. In float32 the score is rounded first, as it is when the row max is computed:
// gradients cancel well only if both passes compute the very same P. In 16 bits the difference is negligible.
template <DType kType>
FMHA_DEVICE float score_minus(float offset, float product, float scale) {
  return kType == DType::kFloat32 ? ptx::mul_rn(product, scale) - offset : fmaf(product, scale, -offset);
}

// The derivatives that `alter_scores` saves for `pull_back_scores`.
template <DType kType, class Frag>
struct ScoreSlopes {
  // float16 has the precision of `tanh_approx`.
  FragmentA<kType == DType::kFloat32 ? kType : DType::kFloat16, Frag::kColumns> cap;
  ScoreModBlock<kType, Frag> mod;
};

// Turns Q K^T into scores, in base e, by applying the scale, the softcap, ALiBi and the biases, and
// `score_mod`. Each score is rounded once after the cap, and alike in every kernel.
template <DType kType, class Frag>
FMHA_DEVICE void alter_scores(typename Frag::Scores& scores, const Frag& frag, Block block, float scale,
                              const typename KeyBiases<Frag>::Values& key_biases,
                              const typename Frag::StagedBias& staged, ScoreSlopes<kType, Frag>& saved) {
  constexpr Features kFeatures = Frag::kFeatures;
  if constexpr (kFeatures.softcap) {
    const float inner = scale / frag.extras.softcap;
    scores.for_each([&](float& x, int, int) {
      x = kType == DType::kFloat32 ? tanhf(x * inner) : ptx::tanh_approx(x * inner);
    });
    saved.cap.assign(scores, [](float capped, int) { return fmaf(-capped, capped, 1); });
    scale = frag.extras.softcap;
  }

  // For ALiBi, a lead is the column's position minus the row's, in the lane's first column. One lead serves
  // both rows unless GQA heads are packed.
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
  constexpr bool kModScales = kFeatures.mods.score && !kFeatures.alibi && !kFeatures.bias.count();
  if constexpr (kFeatures.bias.count() > 0) {
    BiasSum<Frag>::read(frag, block, key_biases, staged, finish);
  } else if constexpr (!kModScales) {
    scores.for_each([&](float, int half, int slot) { finish(half, slot, 0); });
  }
  if constexpr (kFeatures.mods.score) saved.mod.apply(scores, kModScales ? scale : 1, frag, block);
}

// Turns the gradient of the final scores into that of scale * Q K^T. With `adds_to_operands`, it also adds to
// the gradients of the biases and of the tables that `score_mod` reads.
template <DType kType, class Frag>
FMHA_DEVICE void pull_back_scores(typename Frag::Scores& dS, const Frag& frag, Block block,
                                  const ScoreSlopes<kType, Frag>& saved, bool adds_to_operands) {
  constexpr Features kFeatures = Frag::kFeatures;
  if constexpr (kFeatures.mods.score) saved.mod.pull_back(dS, frag, block, adds_to_operands);
  if (adds_to_operands) BiasSum<Frag>::add_gradients(frag, block, dS);
  if constexpr (kFeatures.softcap) {
    dS.for_each([&](float& x, int half, int slot) { x *= saved.cap.get(fragment::element(half, slot)); });
  }
}

}  // namespace fmha
