// The arrays of the quantized and the dense product, each of which is [..., rows, columns].
#pragma once

#include "base/tensor.h"
#include "host/call.h"

namespace fmha {

// An absent operand has no data.
struct Matrices {
  const void* data;
  BatchMap batches;
  i64 rows, columns;

  MappedMatrix mapped(Box box) const {
    return {runtime::make_tensor_map(data, {batches.batches(), rows, 1, columns}, box), batches};
  }
  GlobalMatrix global() const { return {static_cast<const char*>(data), int(rows), int(columns), batches}; }
};

// The result's batch dims, to which each operand's broadcast.
class MatrixBatch {
 public:
  explicit MatrixBatch(const Array& result) : dims_(result.batch(2)) {}

  Matrices add(const Array& operand) {
    if (!operand.present()) return {};
    const BatchMap batches = batch_map(operand.batch(2), dims_);
    runs_ = greatest(runs_, batches.run_count());
    return {operand.data, batches, operand.last(2), operand.last(1)};
  }

  i64 size() const { return batch_map(dims_, dims_).batches(); }
  int runs() const { return runs_; }  // The most of any operand that was added.

 private:
  std::span<const i64> dims_;
  int runs_ = 0;
};

}  // namespace fmha
