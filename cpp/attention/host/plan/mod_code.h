// The user's `score_mod` and `mask_mod`, from the text that a call carries to C++.
//
// Exported programs store that text. It has lines that end in ";" but for the last, whose value is the
// result. A line is an operation of attention/softmax/mod_operations.h, that one's types and numbers, and its
// operands, with spaces between. `v0` to `v4` are the score, batch, head, query and key, and each line gives
// the next.
#pragma once

#include <string>

#include "attention/params/mods.h"

namespace fmha {

// A function that a call lacks is empty.
struct ModCode {
  std::string score, slope, gradients, mask;

  auto operator<=>(const ModCode&) const = default;

  ModFeatures features() const;
  bool mask_reads_batch() const;
  bool mask_reads_head() const;

  // Those that a kernel uses. Throws std::invalid_argument for a word that is not a name or a number.
  std::string definitions(ModFeatures used) const;
};

}  // namespace fmha
