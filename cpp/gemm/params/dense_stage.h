// A pipeline stage of the dense GEMM, in shared memory: a tile of a, and then one of b.
#pragma once

#include "gemm/params/dense.h"

namespace fmha {

template <DenseConfig kConfig>
struct DenseStage {
  static constexpr int kOffsetOfB = kConfig.a.bytes();
  char bytes[kConfig.stage_bytes()];

  // The operands' batch indices. Computed once for a tile, since after each copy the compiler would reload
  // the parameters.
  struct Batches {
    int a, b;
  };
  template <class Matrix>
  static FMHA_DEVICE Batches batches_of(const DenseParams<Matrix>& params, WorkTile work) {
    return {params.a.batches.template at<kConfig.batch_runs>(work.batch),
            params.b.batches.template at<kConfig.batch_runs>(work.batch)};
  }

  // Calls `copy<box, copy_bytes, boxes>(to, matrix, batch, row, column)` for each operand's tile at `k`.
  template <class Matrix, class Copy>
  FMHA_DEVICE void fill(const DenseParams<Matrix>& params, WorkTile work, Batches batches, int k, Copy copy) {
    fill_operand<kConfig.a>(bytes, params.a, batches.a, work.head, k, copy);
    fill_operand<kConfig.b>(bytes + kOffsetOfB, params.b, batches.b, work.tile, k, copy);
  }

 private:
  template <DenseOperand kOperand, class Matrix, class Copy>
  static FMHA_DEVICE void fill_operand(char* to, const Matrix& from, int batch, int tile, int k, Copy copy) {
    const int first_mn = tile * kOperand.mn;
    copy.template operator()<kConfig.box_of(kOperand), kOperand.copy_bytes, kOperand.boxes()>(
        to, from, batch, kOperand.mn_major ? k : first_mn, kOperand.mn_major ? first_mn : k);
  }
};

}  // namespace fmha
