// The functions of the sm90 family's row, and what their choices of tile sizes share.
#pragma once

#include "attention/host/call.h"

namespace fmha {

TiledKernel sm90_forward(const AttentionProblem& problem, const Choice& choice, Tiles tiles);
std::optional<TiledKernel> sm90_backward(const AttentionProblem& problem, const Choice& choice, Pass pass);
std::optional<TiledKernel> sm90_tangent(const AttentionProblem& problem, const Choice& choice,
                                        const Tangents& tangents);
void launch_sm90_forward(const ForwardLaunch& given);
void launch_sm90_backward(const BackwardLaunch& given);
void launch_sm90_tangent(const TangentLaunch& given);

// Gives the bias as many stages as fit, up to three.
template <class Config>
Config with_bias_stages(Config config, const AttentionProblem& problem, const Target& target) {
  int& stages = config.features.bias.stages = problem.may_stage_bias() ? 3 : 0;
  while (stages > 0 && config.shared_bytes() > target.shared_bytes) --stages;
  return config;
}

// Equal slices, as few as fit a consumer's registers.
inline int slice_dim(int dim) { return round_up(ceil_div(dim, ceil_div(dim, 256)), 32); }

}  // namespace fmha
