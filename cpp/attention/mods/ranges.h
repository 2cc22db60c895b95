// Interval arithmetic for `mask_mod`: it shows most blocks to be empty or full without visiting their cells.
#pragma once

#include "attention/mods/operations.h"

namespace fmha::op {

// A closed interval. For floats it is either a single value or everything.
template <class T>
struct Range {
  T low, high;

  FMHA_DEVICE bool is_single() const { return low == high; }
  static FMHA_DEVICE Range any() {
    if constexpr (kIsFloat<T>) {
      return {-ptx::infinity(), ptx::infinity()};
    } else {
      return {kLeast<T>, kGreatest<T>};
    }
  }
  // A bound that does not fit means that the value may have wrapped round.
  static FMHA_DEVICE Range of(i64 low, i64 high) {
    return low < i64(kLeast<T>) || high > i64(kGreatest<T>) ? any() : Range{T(low), T(high)};
  }
};

template <class T>
concept Countable = !kIsFloat<T> && sizeof(T) <= 4;

// For an operation that is monotonic in each operand while the other is fixed.
template <class Op, class T>
FMHA_DEVICE auto from_corners(Op op, Range<T> a, Range<T> b) {
  const i64 corners[] = {op(i64(a.low), i64(b.low)), op(i64(a.low), i64(b.high)), op(i64(a.high), i64(b.low)),
                         op(i64(a.high), i64(b.high))};
  i64 low = corners[0], high = low;
  for (const i64 corner : corners) low = min{}(low, corner), high = max{}(high, corner);
  return Range<decltype(op(a.low, b.low))>::of(low, high);
}

template <class Op, class T>
constexpr bool kIsMonotonic = false;
#define FMHA_MONOTONIC(name, condition) \
  template <class T>                    \
  constexpr bool kIsMonotonic<name, T> = condition;
// clang-format off
FMHA_MONOTONIC(add, true) FMHA_MONOTONIC(sub, true) FMHA_MONOTONIC(mul, true)
FMHA_MONOTONIC(min, true) FMHA_MONOTONIC(max, true) FMHA_MONOTONIC(lt, true) FMHA_MONOTONIC(le, true)
FMHA_MONOTONIC(bit_and, kGreatest<T> == 1) FMHA_MONOTONIC(bit_or, kGreatest<T> == 1)
FMHA_MONOTONIC(bit_xor, kGreatest<T> == 1)
// clang-format on

// `OnValues` runs operations on single values.
template <class OnValues>
struct OnRanges {
  OnValues exact;

  template <class Op, class... T>
  FMHA_DEVICE auto operator()(Op op, Range<T>... operands) const {
    using Result = Range<decltype(exact(op, operands.low...))>;
    if (!(operands.is_single() && ...)) return widest<Result>(op, operands...);
    const auto value = exact(op, operands.low...);
    return Result{value, value};
  }

 private:
  template <class Result, class... Any>
  static FMHA_DEVICE Result widest(Any...) {
    return Result::any();
  }
  template <class Result, class Op, Countable T>
    requires kIsMonotonic<Op, T>
  static FMHA_DEVICE Result widest(Op op, Range<T> a, Range<T> b) {
    return from_corners(op, a, b);
  }
  template <class Result, class T>
  static FMHA_DEVICE Result widest(same, Range<T> x) {
    return x;
  }
  template <class Result, Countable To, Countable From>
  static FMHA_DEVICE Result widest(convert<To>, Range<From> x) {
    return Result::of(x.low, x.high);
  }
  template <class Result, Countable T>
  static FMHA_DEVICE Result widest(eq, Range<T> a, Range<T> b) {
    return {false, a.low <= b.high && b.low <= a.high};
  }
  template <class Result, Countable T>
  static FMHA_DEVICE Result widest(select, Range<bool> which, Range<T> if_false, Range<T> if_true) {
    if (which.is_single()) return which.low ? if_true : if_false;
    return {min{}(if_false.low, if_true.low), max{}(if_false.high, if_true.high)};
  }
  template <class Result, Countable T>
  static FMHA_DEVICE Result widest(div op, Range<T> a, Range<T> b) {
    return b.is_single() && b.low > 0 ? Result{op(a.low, b.low), op(a.high, b.low)} : Result::any();
  }
  template <class Result, Countable T>
  static FMHA_DEVICE Result widest(rem op, Range<T> a, Range<T> b) {
    if (!b.is_single() || b.low <= 0) return Result::any();
    if (div{}(a.low, b.low) == div{}(a.high, b.low)) return {op(a.low, b.low), op(a.high, b.low)};
    return Result::of(i64(a.low) < 0 ? 1 - i64(b.low) : 0, i64(b.low) - 1);
  }
};

}  // namespace fmha::op
