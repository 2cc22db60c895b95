// Finds a tile of the quantized matmul from its index, among the groups if it is ragged.
#pragma once

#include "base/operand.h"
#include "gemm/params/quantized.h"
#include "tile/registers.h"

namespace fmha {

// The rows are cut into "runs": those before the first group, each group's, and those after the last. Sizes
// are clamped to the rows that are left. Each lane takes some consecutive runs.
class RowRuns {
 public:
  FMHA_DEVICE RowRuns(const RaggedGroups& groups, int first_group, int m)
      : sizes_(groups.sizes + first_group),
        first_row_(groups.starts ? load_operand(groups.starts + first_group) : 0),
        groups_(groups.count),
        m_(m) {}

  // Calls `visit(group, rows)` for this lane's runs, if the first starts at `row`, and returns their end.
  template <class Visit>
  FMHA_DEVICE int for_each(int row, Visit visit) const {
    const int each = ceil_div(groups_ + 2, kWarpSize), first = ptx::lane() * each - 1;
#pragma unroll 4
    for (int group = first; group < first + each; ++group) {
      const int size = group < 0 ? first_row_ : group < groups_ ? load_operand(sizes_ + group) : m_;
      const Span rows{row, row + clamp(size, 0, m_ - row)};
      visit(group, rows);
      row = rows.end;
    }
    return row;
  }

 private:
  const int* sizes_;
  int first_row_, groups_, m_;
};

// The whole warp must call it.
template <QuantizedTiling kTiling>
FMHA_DEVICE QuantizedTile find_tile(const QuantizedJob& job, int index) {
  const int half = kTiling.halves ? index - (job.schedule.size() - job.halved) : -1;
  if (kTiling.halves && half >= 0) index -= ceil_div(half, 2);
  const WorkTile work = kTiling.one_tile_high ? WorkTile{index, 0, 0} : job.schedule.at(index);
  const auto tile_of = [](Span rows, int rank) {
    const int first = rows.begin + rank * kTiling.m;
    return Span{first, least(first + kTiling.m, rows.end)};
  };
  const int first_n = (kTiling.paired ? 2 * work.tile + (ptx::block_index() & 1) : work.tile) * kTiling.n;
  if constexpr (!kTiling.ragged) {
    Span rows = tile_of({0, job.m}, work.head);
    const int middle = least(rows.begin + kTiling.m / 2, rows.end);
    if (half >= 0) rows = half % 2 ? Span{middle, rows.end} : Span{rows.begin, middle};
    return {work.batch, work.batch, rows, first_n, job.k};
  } else {
    const int count = job.groups.count, first_batch = work.batch * count;
    const RowRuns runs(job.groups, job.groups.batches.at<kTiling.batch_runs>(first_batch), job.m);
    const int own_rows = runs.for_each(0, [](int, Span) {});
    const int first_row = least(warp_prefix_sum(own_rows) - own_rows, job.m);
    int own_tiles = 0;
    runs.for_each(first_row, [&](int, Span rows) { own_tiles += ceil_div(rows.size(), kTiling.m); });

    int rank = work.head - (warp_prefix_sum(own_tiles) - own_tiles), group = 0;
    Span found = {};
    runs.for_each(first_row, [&](int own, Span rows) {
      const int tiles = ceil_div(rows.size(), kTiling.m);
      if (0 <= rank && rank < tiles) group = own, found = tile_of(rows, rank);
      rank -= tiles;
    });
    // At most one lane found it, and the others hold zeros.
    const auto shared = [](int x) { return ptx::uniform(warp_sum(x)); };
    group = shared(group);
    const bool has_weight = 0 <= group && group < count;
    return {first_batch + (has_weight ? group : 0),
            work.batch,
            {shared(found.begin), shared(found.end)},
            first_n,
            has_weight ? job.k : 0};
  }
}

}  // namespace fmha
