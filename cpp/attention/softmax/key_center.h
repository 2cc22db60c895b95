// The component common to a head's keys. A row of dS sums to zero but for rounding, so subtracting the center
// from K leaves dQ the same, except that it no longer amplifies that error. See docs/reference/accuracy.md.
#pragma once

#include "attention/params/backward.h"
#include "tile/registers.h"

namespace fmha {

template <DType kType, int kDim>
class KeyCenter {
  using Value = Element<kType>;

 public:
  FMHA_DEVICE KeyCenter(const BackwardJob& job, int batch, int key_head)
      : values_(static_cast<const Value*>(job.key_centers) + (i64(batch) * job.key_heads + key_head) * kDim) {
  }

  // With K stationary: (key - center) / 2 for a 16-bit pair. Halved, it cannot overflow.
  static FMHA_DEVICE u32 centered_halves(u32 keys, u32 offsets) {
    return ptx::multiply_add<kType>(keys, kHalves, offsets);
  }
  static FMHA_DEVICE u32 offsets_of(u32 pair) { return ptx::multiply_add<kType>(pair, kHalves | kSigns, 0); }
  // For two values of one column.
  FMHA_DEVICE u32 offsets_at(int column) const {
    return column < kDim ? offsets_of(load_operand(values_ + column) * 0x10001u) : 0;
  }
  FMHA_DEVICE const Value* values() const { return values_; }

  // With Q stationary: subtracts the center, times a factor for each row, from dQ.
  template <int kColumns>
  FMHA_DEVICE void subtract_from(Accumulator<kColumns>& acc_dQ, int first_column,
                                 const float (&factors)[2]) const {
    constexpr int kRun = kDim % 2 ? 1 : 2;
#pragma unroll
    for (int slot = 0; slot < kColumns / 4; slot += kRun) {
      const int column = first_column + fragment::column(ptx::lane(), slot);
      Vector<Value, kRun> run = {};
      if (column < kDim) run = load_operand(reinterpret_cast<const Vector<Value, kRun>*>(values_ + column));
      float center[kRun];
      read_floats<kType, kRun>(center, &run);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
        acc_dQ.x[fragment::element(i % 2, slot + i / 2)] -= factors[i % 2] * center[i / 2];
    }
  }

 private:
  static constexpr u32 kHalves = kType == DType::kFloat16 ? 0x38003800 : 0x3f003f00, kSigns = 0x80008000;

  const Value* values_;
};

}  // namespace fmha
