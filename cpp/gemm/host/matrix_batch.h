// The arrays of a matmul call, each of which is [..., rows, columns].
#pragma once

#include "base/tensor.h"
#include "host/array.h"

namespace fmha {

// The result's batch dims, to which each operand's broadcast.
class MatrixBatch {
 public:
  explicit MatrixBatch(const Array& result) : dims_(result.batch(2)) {}
  explicit MatrixBatch(std::span<const i64> dims) : dims_(dims) {}

  // An absent operand has no data.
  GlobalMatrix add(const Array& operand) {
    if (!operand.present()) return {};
    const BatchMap batches = batch_map(operand.batch(2), dims_);
    runs_ = greatest(runs_, batches.run_count());
    return {operand.as<char>(), int(operand.last(2)), int(operand.last(1)), batches};
  }

  i64 size() const { return batch_map(dims_, dims_).batches(); }
  int runs() const { return runs_; }  // The most of any operand added so far.

 private:
  std::span<const i64> dims_;
  int runs_ = 0;
};

}  // namespace fmha
