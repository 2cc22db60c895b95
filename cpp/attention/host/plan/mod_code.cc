#include "attention/host/plan/mod_code.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <sstream>
#include <vector>

#include "host/kernel.h"

namespace fmha {
namespace {

using Words = std::vector<std::string>;

std::vector<Words> lines_of(const std::string& code) {
  std::vector<Words> lines;
  std::istringstream all(code);
  for (std::string line; std::getline(all, line, ';');) {
    std::istringstream words(line);
    lines.emplace_back(std::istream_iterator<std::string>(words), std::istream_iterator<std::string>());
  }
  return lines;
}

int count_word(const std::string& code, const std::string& word) {
  int count = 0;
  for (const Words& line : lines_of(code)) count += std::ranges::count(line, word);
  return count;
}

bool is_number(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == word.npos;
}

// Every name is looked up among the operations and their types, so no text reaches anything else.
std::string spelled(const std::string& word) {
  if (is_number(word)) return word + "ull";
  require(word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == word.npos,
          "a call's score_mod or mask_mod has the malformed word \"" + word + "\"");
  return word == "bool" ? word : "op::" + word;
}

// Roughly how many instructions an operation takes.
int length_of(const std::string& operation) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, operation) > 0;
  };
  if (among({"constant", "same", "neg", "abs"})) return 0;
  if (among({"div", "rem", "sqrt", "exp", "exp2", "add_gradient"})) return 10;
  if (among({"log", "log2", "log1p", "expm1", "tanh", "erf", "erfc", "cbrt", "sinh", "cosh", "asin", "acos",
             "atan", "atanh"}))
    return 30;
  return among({"sin", "cos", "tan", "pow", "atan2", "asinh", "acosh"}) ? 100 : 1;
}

// The compiler's time grows faster than the code, and can reach many minutes if such a function is written
// out for each of a lane's cells.
bool is_long(const std::string& code) {
  int length = 0;
  for (const Words& line : lines_of(code)) length += length_of(line[0]);
  return length > 64;
}

std::string definition(const std::string& name, const std::string& code) {
  // A single use of the score may merge with its scaling. Several must all see it rounded alike, or terms
  // that should cancel would not.
  std::string body = count_word(code, "v0") > 1 ? "    const auto v0 = run(op::same{}, score);\n"
                                                : "    [[maybe_unused]] const Score v0 = score;\n";
  int next = 5;
  for (const Words& line : lines_of(code)) {
    require(!line.empty(), "a call's score_mod or mask_mod has an empty line");
    std::string fixed, operands;
    for (const std::string& word : std::span(line).subspan(1)) {
      if (word[0] == 'v' && is_number(word.substr(1))) {
        operands += ", " + word;
      } else {
        fixed += (fixed.empty() ? "<" : ", ") + spelled(word);
      }
    }
    body += "    [[maybe_unused]] const auto v" + std::to_string(next++) + " = run(" + spelled(line[0]) +
            fixed + (fixed.empty() ? "" : ">") + "{}" + operands + ");\n";
  }
  return "template <Features>\nstruct fmha::" + name +
         " {\n  static constexpr bool kLong = " + (is_long(code) ? "true" : "false") +
         ";\n  template <class Run, class Score, class Index>\n" +
         "  static FMHA_DEVICE auto at(Run& run, Score score, Index v1, Index v2, Index v3, Index v4) {\n" +
         body + "    return v" + std::to_string(next - 1) + ";\n  }\n};\n";
}

}  // namespace

ModFeatures ModCode::features() const {
  return {!score.empty(), !mask.empty(), !slope.empty(),
          gradients.empty() ? 0 : count_word(gradients, "add_gradient")};
}

bool ModCode::mask_reads_batch() const { return count_word(mask, "v1") > 0; }
bool ModCode::mask_reads_head() const { return count_word(mask, "v2") > 0; }

std::string ModCode::definitions(ModFeatures used) const {
  return (used.score ? definition("ScoreMod", score) : "") +
         (used.slope ? definition("ScoreSlope", slope) : "") +
         (used.gradient_reads ? definition("TableGradients", gradients) : "") +
         (used.mask ? definition("MaskMod", mask) : "");
}

}  // namespace fmha
