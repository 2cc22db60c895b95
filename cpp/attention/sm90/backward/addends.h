// Subtracts the LSE from S^T and delta from dP^T on the tensor cores, as one more step along K of each GEMM.
// The queries are the columns, so a lane would otherwise load 2 values from shared memory for every 4
// columns. Those loads wait behind wgmma's own, and take a tenth of shared memory's time.
#pragma once

#include "attention/softmax/lse_delta.h"
#include "tile/warpgroup_mma.h"

namespace fmha {

// A block's addends in shared memory: the B operand.
template <int kColumns>
struct ColumnAddends {
  lse_delta::Addends values[kColumns];

  static FMHA_DEVICE const void* source(const BackwardScratch& scratch, int batch, int head,
                                        int first_query) {
    return scratch.addends_of(batch, head) + first_query;
  }
};

// The A operands: ones where B has one kind of addend, and zeros elsewhere. All 64 rows read the same 8.
// The consumers have no registers for them.
struct AddendSelectors {
  lse_delta::Addends rows[lse_delta::kPerQuery + 1][8];  // The last are zeros, for K from 8 on.

  // With large scores they select nothing.
  FMHA_DEVICE void init(bool large_scores) {
    const u32 ones = large_scores ? 0 : 0x3f803f80;
#pragma unroll 1
    for (int i = 0; i < 8; ++i)
      rows[0][i] = {ones, ones, 0, 0}, rows[1][i] = {0, 0, ones, ones}, rows[2][i] = {};
  }

  // For the end of a GEMM; see `start_mma`.
  template <int kColumns>
  FMHA_DEVICE void add(Accumulator<kColumns>& acc, const ColumnAddends<kColumns>& addends,
                       lse_delta::Kind kind) const {
    ptx::Wgmma<kColumns>::template run<DType::kBFloat16, DType::kBFloat16, false, false>(
        acc.x, ptx::narrow_matrix_descriptor(rows[kind], (lse_delta::kPerQuery - kind) * sizeof(rows[0]), 0),
        ptx::narrow_matrix_descriptor(&addends, 0, sizeof(rows[0])), true);
  }
};

}  // namespace fmha
