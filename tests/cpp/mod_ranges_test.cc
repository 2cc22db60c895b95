// An operation's interval contains its result on any values of its operands', and is tight where it matters.
#define FMHA_INSTRUCTION_SET 90
#include "prelude.h"
// The prelude comes first.
#include <random>

#include "attention/mods/ranges.h"
#include "check.h"

using namespace fmha::op;

struct Exactly {
  auto operator()(auto operation, auto... operands) const { return operation(operands...); }
};
constexpr OnRanges<Exactly> on_ranges;
std::mt19937 generator(0);

// Short ones, near the places where integers wrap round or change sign.
template <class T>
Range<T> some_range() {
  const i64 corners[] = {kLeast<T>, -40, -3, 0, 5, 100, i64(kGreatest<T>) - 9};
  const auto within = [](i64 x) { return T(max{}(i64(kLeast<T>), min{}(x, i64(kGreatest<T>)))); };
  const i64 low = corners[generator() % 7] + generator() % 4;
  return {within(low), within(low + generator() % 3 * (generator() % 9))};
}

template <class T>
void check_within(Range<T> range, T value) {
  CHECK(range.low <= value && value <= range.high);
}

template <class T>
void check_type() {
  for (int trial = 0; trial < 2000; ++trial) {
    const Range<T> a = some_range<T>(), b = some_range<T>();
    const Range<bool> which = some_range<bool>();
    for (i64 x = a.low; x <= a.high; ++x) {
      for (i64 y = b.low; y <= b.high; ++y) {
        const auto binary = [&](auto... each) {
          (check_within(on_ranges(each, a, b), each(T(x), T(y))), ...);
        };
        binary(min{}, max{}, lt{}, le{}, eq{}, bit_and{}, bit_or{}, bit_xor{});
        if constexpr (kGreatest<T> > 1)
          binary(add{}, sub{}, mul{}, fmha::op::div{}, rem{}, shift_right_arithmetic{});
        for (const bool w : {which.low, which.high})
          check_within(on_ranges(fmha::op::select{}, which, a, b), w ? T(y) : T(x));
      }
      const auto unary = [&](auto... each) { (check_within(on_ranges(each, a), each(T(x))), ...); };
      unary(same{}, convert<bool>{}, convert<i8>{}, convert<u32>{}, convert<i32>{}, convert<i64>{},
            convert<f32>{});
    }
  }
}

int main() {
  check_type<bool>(), check_type<i8>(), check_type<u8>(), check_type<i32>(), check_type<u32>();
  const Range<int> queries{256, 383}, keys{128, 255}, width{128, 128};
  CHECK(on_ranges(le{}, keys, queries).low && !on_ranges(le{}, queries, keys).high);
  CHECK(on_ranges(fmha::op::div{}, keys, width).is_single() && on_ranges(rem{}, keys, width).high == 127);
  report();
}
