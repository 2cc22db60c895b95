// Stores each query's LSE and delta for the backward kernels, and reads them. `read(kind)` returns a function
// from a cell's half and slot to its query's value.
#pragma once

#include "attention/params/backward_scratch.h"
#include "tile/registers.h"

namespace fmha {

FMHA_DEVICE void store_addend(const BackwardScratch& scratch, int batch, int head, int query,
                              lse_delta::Kind kind, float x) {
  if (!(fabsf(x) < ptx::infinity())) scratch.header->has_large_scores = true, x = 0;
  // Cutting bits off leaves exact remainders, and cannot overflow.
  const auto rest = [](float y) { return y - ptx::from_bits(ptx::to_bits(y) & 0xffff0000); };
  scratch.addends_of(batch, head)[query].of[kind] = {
      ptx::byte_perm(ptx::to_bits(x), ptx::to_bits(rest(x)), 0x7632), ptx::to_bits(rest(rest(x))) >> 16};
}

FMHA_DEVICE void store_delta(const BackwardScratch& scratch, int batch, int head, int query, float delta) {
  scratch.lse_delta_of(batch, head)[lse_delta::offset(lse_delta::kDelta, query)] = delta;
  if (scratch.all_addends) store_addend(scratch, batch, head, query, lse_delta::kDelta, -delta);
}

// Padding, and a query that saw no key, have an LSE of -inf, and get weights of zero.
FMHA_DEVICE float lse_in_base_2(float lse) {
  return lse == -ptx::infinity() ? ptx::infinity() : lse * kLog2E;
}
FMHA_DEVICE bool is_large_lse(float lse) {
  return lse != -ptx::infinity() && fabsf(lse * kLog2E) > kLargestPlainScore;
}

FMHA_DEVICE void store_lse(const BackwardScratch& scratch, int batch, int head, int query, float lse,
                           float scale) {
  const bool no_keys = lse == -ptx::infinity();
  if (is_large_lse(lse)) scratch.header->has_large_scores = true;
  scratch.lse_delta_of(batch, head)[lse_delta::offset(lse_delta::kLse, query)] = lse_in_base_2(lse);
  if (scratch.all_addends)
    store_addend(scratch, batch, head, query, lse_delta::kLse, -(no_keys ? 0x1p100f : lse) / scale);
}

// When the queries are the columns: in shared memory, loaded with each block.
template <int kColumns>
struct alignas(16) ColumnLseDelta {
  float values[kColumns * lse_delta::kPerQuery];

  // What to copy into `values`.
  static FMHA_DEVICE const float* source(const BackwardScratch& scratch, int batch, int head,
                                         int first_query) {
    return scratch.lse_delta_of(batch, head) + first_query * lse_delta::kPerQuery;
  }

  FMHA_DEVICE auto read(lse_delta::Kind kind) const {
    const float* first = values + lse_delta::offset(kind, fragment::column(ptx::lane(), 0));
    Vector<float, 4> fours[kColumns / 16];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i)
      fours[i] = *reinterpret_cast<const Vector<float, 4>*>(first + i * 16 * lse_delta::kPerQuery);
    return [fours](int, int slot) { return fours[slot / 4].x[slot % 4]; };
  }
};

// When the queries are the rows: in registers, for the whole main loop.
struct RowLseDelta {
  float values[lse_delta::kPerQuery][2];

  // `first_query` is a multiple of 16.
  FMHA_DEVICE void load(const float* of_head, int first_query) {
    const float* own = of_head + (first_query * lse_delta::kPerQuery +
                                  lse_delta::offset(lse_delta::kLse, fragment::row(ptx::lane(), 0)));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[lse_delta::kLse][half] = own[lse_delta::offset(lse_delta::kLse, fragment::row(0, half))];
      values[lse_delta::kDelta][half] = own[lse_delta::offset(lse_delta::kDelta, fragment::row(0, half))];
    }
  }

  FMHA_DEVICE auto read(lse_delta::Kind kind) const {
    return [this, kind](int half, int) { return values[kind][half]; };
  }
};

}  // namespace fmha
