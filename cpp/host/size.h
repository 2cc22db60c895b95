// A size that `jax.export` may leave symbolic. Scratch memory is laid out in these, so that one model gives
// both the planner's offsets and the formula for an exported program's buffer.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/base.h"

namespace fmha {

struct Size {
  i64 value = 0;          // A number or, if it is negative, the symbol with the index ~value.
  std::string operation;  // Or this, of the two operands: "+", "*", "//", "min" or "max".
  std::vector<Size> operands;

  Size(i64 value = 0) : value(value) {}
  Size(std::string operation, Size a, Size b) : operation(operation), operands{a, b} {}

  bool is_known() const { return operation.empty() && value >= 0; }
  bool may_exceed(i64 limit) const { return !is_known() || value > limit; }

  friend Size operator+(Size a, Size b) { return apply("+", a, b, a.value + b.value); }
  friend Size operator*(Size a, Size b) { return apply("*", a, b, a.value * b.value); }
  friend Size operator/(Size a, int by) { return apply("//", a, by, a.value / by); }
  friend Size least(Size a, Size b) { return apply("min", a, b, std::min(a.value, b.value)); }
  friend Size greatest(Size a, Size b) { return apply("max", a, b, std::max(a.value, b.value)); }
  friend Size ceil_div(Size a, int by) { return (a + (by - 1)) / by; }
  friend Size round_up(Size a, int to) { return ceil_div(a, to) * to; }

 private:
  static Size apply(const char* operation, Size a, Size b, i64 if_known) {
    return a.is_known() && b.is_known() ? Size(if_known) : Size(operation, a, b);
  }
};

}  // namespace fmha
