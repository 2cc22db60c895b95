// The MMA accumulator layout: how a matrix of 16 rows is spread over the registers of a warp.
#pragma once

#include "base/base.h"

namespace fmha::fragment {

constexpr int kWarpRows = 16;
constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

// The K of one MMA: 32 bytes of any type.
FMHA_CONSTEXPR int mma_k(DType type) { return 32 / bytes_of(type); }

// A lane holds two rows, 8 apart; `half` says which. In each it holds two adjacent columns of every eight.
FMHA_CONSTEXPR int half_of(int element) { return element / 2 % 2; }
FMHA_CONSTEXPR int row(int lane, int half) { return lane / 4 + 8 * half; }

// A "slot" is an index into the columns that one lane holds, from left to right.
FMHA_CONSTEXPR int slot_of(int element) { return element / 4 * 2 + element % 2; }
FMHA_CONSTEXPR int element(int half, int slot) { return slot / 2 * 4 + half * 2 + slot % 2; }
FMHA_CONSTEXPR int column(int lane, int slot) { return slot / 2 * 8 + lane % 4 * 2 + slot % 2; }

// A bit mask of the lane's slots whose columns are in `columns`. The matrix must have fewer than 256 columns.
FMHA_CONSTEXPR u64 slots_in(Span columns, int lane) {
  const auto slots_before = [lane](int column) {
    const int offset = clamp(column - lane % 4 * 2, 0, 248);
    return (1ull << (offset / 8 * 2 + least(offset % 8, 2))) - 1;
  };
  return slots_before(columns.end) & ~slots_before(columns.begin);
}

}  // namespace fmha::fragment
