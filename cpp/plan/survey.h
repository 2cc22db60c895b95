// The kernel that finds which blocks segments and a dense mask leave visible, and the memory for its lists.
#pragma once

#include <optional>

#include "plan/problem.h"

namespace fmha {

struct SurveyPlan {
  KernelPlan kernel;
  int tiles, heads, members;
  BlockLists lists;  // Without their address.
};

// Enough for any device's tiles, held on either side.
i64 block_list_bytes(const AttentionProblem& problem);

// Nothing, if the problem has neither of those masks.
std::optional<SurveyPlan> plan_survey(const AttentionProblem& problem, bool holds_keys, int held_rows,
                                      const Target& target);

}  // namespace fmha
