// When precision="8bit" multiplies Q and K in int8, and the kernels and the scratch memory that round them.
#pragma once

#include "attention/host/plan/problem.h"
#include "attention/params/int8_scores.h"

namespace fmha {

// Why the problem is multiplied as usual on any GPU, or "".
std::string obstacle_to_int8_scores(const AttentionProblem& problem);

Size int8_scores_bytes(const AttentionProblem& problem, const Lengths& lengths);

struct Int8ScoresPlan {
  KernelPlan statistics, rounding;
  int query_blocks;
};

Int8ScoresPlan plan_int8_scores(const AttentionProblem& problem, const Target& target);

// Gives `params` its arrays in the scratch memory.
void place_int8_scores(const AttentionProblem& problem, char* memory, Int8Params& params);

}  // namespace fmha
