// The user's `score_mod` and `mask_mod`, from the text that a call carries to C++.
//
// Exported programs store that text. It is a list of lines, separated by ";", and the last gives the result.
// A line has the name of an operation in attention/mods/operations.h, its template arguments and its
// operands, separated by spaces. `v0` to `v4` are the score, batch, head, query and key, and each line
// defines the next value.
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

  // The C++ of those that a kernel uses. Throws std::invalid_argument for a word that is not a name or a
  // number.
  std::string definitions(ModFeatures used) const;
};

}  // namespace fmha
