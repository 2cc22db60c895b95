// From the arrays of a matmul call, each [..., rows, columns], to what a family's launch function gets.
#pragma once

#include "gemm/host/plan/family.h"
#include "host/launch.h"

namespace fmha {

// An absent operand has no data.
struct Matrices {
  const void* data;
  BatchMap batches;
  i64 rows, columns;

  MappedMatrix mapped(Box box) const {
    if (!data) return {};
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
  int runs() const { return runs_; }  // The most of any operand added so far.

 private:
  std::span<const i64> dims_;
  int runs_ = 0;
};

struct QuantizedLaunch {
  const QuantizedPlan& plan;
  runtime::Stream stream;
  QuantizedOperands<Matrices> operands;
  QuantizedJob job;
};

struct DenseLaunch {
  const DensePlan& plan;
  runtime::Stream stream;
  Matrices a, b;
  DenseJob job;
};

}  // namespace fmha
