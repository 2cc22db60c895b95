// Applies a weight's input order: gathers the columns of x before the matmul, or scatters those of x's
// gradient after it. A row passes through shared memory, so that every global access is a whole vector.
#pragma once

#include "base/operand.h"
#include "base/vector.h"
#include "gemm/params/reorder.h"
#include "tile/staged.h"

namespace fmha {

template <ReorderConfig kConfig>
struct ReorderColumns {
  using Params = ReorderJob;

  static constexpr int kWidth = kConfig.kVectorColumns;
  using Values = Vector<u16, kWidth>;
  using Inputs = Vector<int, kWidth / 2>;

  static FMHA_DEVICE void run(const ReorderJob& job) {
    if constexpr (!kConfig.scatters) ptx::let_next_kernel_start();
    const u32 m = job.from.rows, block = ptx::block_index(), row = block / kConfig.parts;
    const int columns = job.from.columns, width = round_up(ceil_div(columns, kConfig.parts), kWidth);
    const int first = block % kConfig.parts * width;
    const Span all{0, columns}, own{first, least(first + width, columns)};
    const auto batch_of = [&](const GlobalMatrix& x) {
      return i64(x.batches.at<kConfig.batch_runs>(row / m));
    };
    const u16* from =
        reinterpret_cast<const u16*>(job.from.data) + (batch_of(job.from) * m + row % m) * columns;
    const int* order = reinterpret_cast<const int*>(job.order.data) + batch_of(job.order) * columns;

    Inputs inputs[kConfig.vectors][2];
    Values loaded[kConfig.vectors];
    for_each_vector<kConfig.parts>(own, [&](int vector, int column) {
      const auto* pair = reinterpret_cast<const Inputs*>(order + column);
      inputs[vector][0] = load_operand(pair), inputs[vector][1] = load_operand(pair + 1);
    });
    for_each_vector<1>(all, [&](int vector, int column) {
      loaded[vector] = load_operand(reinterpret_cast<const Values*>(from + column));
    });

    u16* staged = reinterpret_cast<u16*>(ptx::dynamic_shared());
    // The clamp keeps a wild order inside the row.
    const auto cell = [&](int vector, int i) -> u16& {
      return staged[clamp(inputs[vector][i / 4].x[i % 4], 0, columns - 1)];
    };
    for_each_vector<1>(all, [&](int vector, int column) {
      if constexpr (kConfig.scatters) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) cell(vector, i) = loaded[vector].x[i];
      } else {
        reinterpret_cast<Values&>(staged[column]) = loaded[vector];
      }
    });
    ptx::sync_block();
    for_each_vector<kConfig.parts>(own, [&](int vector, int column) {
      Values values;
      if constexpr (kConfig.scatters) {
        values = reinterpret_cast<const Values&>(staged[column]);
      } else {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values.x[i] = cell(vector, i);
      }
      *reinterpret_cast<Values*>(job.to + i64(row) * columns + column) = values;
    });
  }

 private:
  template <int kParts, class Use>
  static FMHA_DEVICE void for_each_vector(Span columns, Use use) {
#pragma unroll
    for (int i = 0; i < ceil_div(kConfig.vectors, kParts); ++i) {
      const int column = columns.begin + (i * kConfig.kThreads + ptx::thread_index()) * kWidth;
      if (column < columns.end) use(i, column);
    }
  }
};

}  // namespace fmha
