// The dense matmul's table and handler.
#include "gemm/host/plan/dense.h"
#include "gemm/host/call.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

constexpr Operand kDenseOperands[] = {
    {.name = "a", .axes = "??", .dtype = "first", .required = true, .broadcasts = true},
    {.name = "b", .axes = "??", .dtype = "first", .required = true, .broadcasts = true},
    {.name = "row_scales", .axes = "m1", .dtype = "any", .broadcasts = true},
    {.name = "column_scales", .axes = "1n", .dtype = "any", .broadcasts = true},
    {.name = "beta", .axes = "11", .dtype = "any", .broadcasts = true},
    {.name = "c", .axes = "mn", .dtype = "any", .broadcasts = true}};

struct DenseAttributes {
  bool transpose_a, transpose_b, full_precision;
  std::string_view forced;
  FMHA_FIELDS(DenseAttributes, transpose_a, transpose_b, full_precision, forced);
};

void dense_product(const Call& call) {
  const auto options = call.attributes<DenseAttributes>();
  const Array &a = call.operands.at(0), &b = call.operands.at(1), &row_scales = call.operands.at(2),
              &column_scales = call.operands.at(3), &beta = call.operands.at(4), &c = call.operands.at(5),
              &result = call.results.at(0);
  call.check_operands(kDenseOperands, result.batch(2), {{'M', result.last(2)}, {'N', result.last(1)}});
  MatrixBatch batch(result);
  const Matrices left = batch.add(a), right = batch.add(b);
  const auto broadcast = [&](const Array& array) {
    const Matrices x = batch.add(array);
    return Broadcast{x.data, x.batches, int(x.rows), int(x.columns)};
  };
  DenseJob job{.result = result.to_write(0),
               .row_scales = broadcast(row_scales),
               .column_scales = broadcast(column_scales),
               .beta = broadcast(beta),
               .c = broadcast(c),
               .m = int(result.last(2)),
               .n = int(result.last(1)),
               .k = int(options.transpose_a ? left.rows : left.columns),
               .schedule = {}};
  const DenseProblem problem{.dtype = a.dtype(),
                             .result_dtype = result.dtype(),
                             .batches = batch.size(),
                             .rows = result.last(2),
                             .columns = result.last(1),
                             .k = a.last(1 + options.transpose_a),
                             .transpose_a = options.transpose_a,
                             .transpose_b = options.transpose_b,
                             .full_precision = options.full_precision,
                             .forced = std::string(options.forced),
                             .scales_rows = row_scales.present(),
                             .scales_columns = column_scales.present(),
                             .addend_dtype = c.present() ? std::optional(c.dtype()) : std::nullopt,
                             .batch_runs = batch.runs(),
                             .misaligned = call.misaligned({&a, &b})};
  const DensePlan* found = plan_to_launch<plan_dense>(call, problem);
  if (!found) return;
  const DensePlan& plan = *found;

  require(a.last(2 - options.transpose_a) == problem.rows &&
              b.last(1 + options.transpose_b) == problem.columns &&
              b.last(2 - options.transpose_b) == problem.k && beta.present() == c.present(),
          "the operands of gemm do not agree");
  job.schedule = plan.schedule;
  if (plan.choice.family == &kSm90) {
    const Box a_box = plan.config.a.box(problem.dtype), b_box = plan.config.b.box(problem.dtype);
    return launch(plan.kernel, call.stream,
                  DenseParams<MappedMatrix>{left.mapped(a_box), right.mapped(b_box), job});
  }
  launch(plan.kernel, call.stream, DenseParams<GlobalMatrix>{left.global(), right.global(), job});
}

}  // namespace

const Operation kDenseMatmul{"jax_fmha_dense_product", kDenseOperands, false, field_names<DenseAttributes>(),
                             dense_product};

}  // namespace fmha
