// The backward kernels' view of each query's LSE and delta, which BackwardPrepare stores. `read(kind)`
// returns a function from a cell's half and slot to its query's value.
#pragma once

#include "attention/params/backward_scratch.h"
#include "tile/registers.h"

namespace fmha {

// When the queries are the columns: in shared memory, loaded with each block.
template <int kColumns>
struct alignas(16) ColumnLseDelta {
  float values[kColumns * lse_delta::kPerQuery];

  // What to copy into `values`.
  static FMHA_DEVICE const float* source(const float* of_head, int first_query) {
    return of_head + first_query * lse_delta::kPerQuery;
  }

  FMHA_DEVICE auto read(lse_delta::Kind kind) const {
    const float* first = values + lse_delta::offset(kind, fragment::column(ptx::lane(), 0));
    return [first](int, int slot) {
      const auto four =
          *reinterpret_cast<const Vector<float, 4>*>(first + slot / 4 * 16 * lse_delta::kPerQuery);
      return four.x[slot % 4];
    };
  }
};

// When the queries are the rows: in registers, for the whole main loop.
struct RowLseDelta {
  float values[lse_delta::kPerQuery][2];

  FMHA_DEVICE void load(const float* of_head, int first_query) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + fragment::row(ptx::lane(), half);
      values[lse_delta::kLse][half] = of_head[lse_delta::offset(lse_delta::kLse, query)];
      values[lse_delta::kDelta][half] = of_head[lse_delta::offset(lse_delta::kDelta, query)];
    }
  }

  FMHA_DEVICE auto read(lse_delta::Kind kind) const {
    return [this, kind](int half, int) { return values[kind][half]; };
  }
};

}  // namespace fmha
