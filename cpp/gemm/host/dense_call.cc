#include "gemm/host/dense_call.h"

#include "gemm/host/dense.h"
#include "gemm/host/matrices.h"
#include "host/launch.h"

namespace fmha {

void dense_product(const Call& call, const DenseOptions& options) {
  const Array &a = call.operands.at(0), &b = call.operands.at(1), &row_scales = call.operands.at(2),
              &column_scales = call.operands.at(3), &beta = call.operands.at(4), &c = call.operands.at(5),
              &result = call.results.at(0);
  call.require_separate_results(6);
  MatrixBatch batch(result);
  const Matrices left = batch.add(a), right = batch.add(b);
  const auto broadcast = [&](const Array& array) {
    const Matrices x = batch.add(array);
    return Broadcast{x.data, x.batches, int(x.rows), int(x.columns)};
  };
  DenseJob job{.result = result.aligned(),
               .row_scales = broadcast(row_scales),
               .column_scales = broadcast(column_scales),
               .beta = broadcast(beta),
               .c = broadcast(c),
               .rows = int(result.last(2)),
               .columns = int(result.last(1)),
               .depth = int(options.transpose_a ? left.rows : left.columns),
               .schedule = {}};
  const DenseProblem problem{.dtype = a.dtype(),
                             .result_dtype = result.dtype(),
                             .batches = batch.size(),
                             .rows = result.last(2),
                             .columns = result.last(1),
                             .depth = a.last(1 + options.transpose_a),
                             .transpose_a = options.transpose_a,
                             .transpose_b = options.transpose_b,
                             .full_precision = options.full_precision,
                             .forced = std::string(options.forced),
                             .scales_rows = row_scales.present(),
                             .scales_columns = column_scales.present(),
                             .addend_dtype = c.present() ? std::optional(c.dtype()) : std::nullopt,
                             .batch_runs = batch.runs(),
                             .misaligned = call.misaligned({0, 1})};
  const DensePlan& plan = planned<plan_dense>(call, problem);
  if (call.only_loads) return;

  require(b.dtype() == problem.dtype && a.last(2 - options.transpose_a) == problem.rows &&
              b.last(1 + options.transpose_b) == problem.columns &&
              b.last(2 - options.transpose_b) == problem.depth && beta.present() == c.present(),
          "the operands of gemm do not agree");
  job.schedule = plan.schedule;
  if (plan.family == Family::kSm90) {
    const Box a_box = plan.config.a.box(problem.dtype), b_box = plan.config.b.box(problem.dtype);
    return launch(plan.kernel, call.stream,
                  DenseParams<MappedMatrix>{left.mapped(a_box), right.mapped(b_box), job});
  }
  launch(plan.kernel, call.stream, DenseParams<GlobalMatrix>{left.global(), right.global(), job});
}

}  // namespace fmha
