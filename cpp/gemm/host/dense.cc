// The dense GEMM's operand table and handler.
#include <array>

#include "gemm/host/matrix_batch.h"
#include "gemm/host/plan/family.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

constexpr Operand kDenseOperands[] = {
    {.name = "a", .axes = "MK", .dtype = "first", .required = true, .broadcasts = true},
    {.name = "b", .axes = "KN", .dtype = "any", .required = true, .broadcasts = true},
    {.name = "row_scales", .axes = "m1", .dtype = "any", .broadcasts = true},
    {.name = "column_scales", .axes = "1n", .dtype = "any", .broadcasts = true},
    {.name = "beta", .axes = "11", .dtype = "any", .broadcasts = true},
    {.name = "c", .axes = "mn", .dtype = "any", .broadcasts = true}};

struct DenseAttributes {
  bool transpose_a, transpose_b, full_precision;
  std::string_view forced;
  FMHA_FIELDS(DenseAttributes, transpose_a, transpose_b, full_precision, forced);
};

void dense_gemm(Call& call) {
  const auto options = call.attributes<DenseAttributes>();
  const Operands<kDenseOperands> given{call.operands};
  const Array &a = given["a"], &b = given["b"], &row_scales = given["row_scales"],
              &column_scales = given["column_scales"], &beta = given["beta"], &c = given["c"],
              &result = call.results.at(0);
  const i64 m = result.last(2), n = result.last(1), k = a.last(1 + options.transpose_a);
  auto table = std::to_array(kDenseOperands);
  if (options.transpose_a) table[0].axes = "KM";
  if (options.transpose_b) table[1].axes = "NK";
  call.check_operands(table, result.batch(2), {{'M', m}, {'N', n}});
  require(beta.present() == c.present(), "gemm takes both beta and c, or neither");

  MatrixBatch batch(result);
  const GlobalMatrix a_matrix = batch.add(a), b_matrix = batch.add(b);
  const auto broadcast = [&](const Array& array) {
    const GlobalMatrix x = batch.add(array);
    return Broadcast{x.data, x.batches, x.rows, x.columns};
  };
  DenseJob job{.result = result.rows_to_write(0),
               .row_scales = broadcast(row_scales),
               .column_scales = broadcast(column_scales),
               .beta = broadcast(beta),
               .c = broadcast(c),
               .m = int(m),
               .n = int(n),
               .k = int(k)};
  const DenseProblem problem{.a_dtype = a.dtype(),
                             .b_dtype = b.dtype(),
                             .result_dtype = result.dtype(),
                             .batches = batch.size(),
                             .m = m,
                             .n = n,
                             .k = k,
                             .transpose_a = options.transpose_a,
                             .transpose_b = options.transpose_b,
                             .full_precision = options.full_precision,
                             .forced = std::string(options.forced),
                             .scales_rows = row_scales.present(),
                             .scales_columns = column_scales.present(),
                             .addend_dtype = c.present() ? std::optional(c.dtype()) : std::nullopt,
                             .one_column_scale = job.column_scales.columns == 1,
                             .one_addend_row = job.c.rows == 1,
                             .one_addend_column = job.c.columns == 1,
                             .batch_runs = batch.runs(),
                             .misaligned = call.misaligned({&a, &b})};
  const DensePlan* plan = plan_to_launch<plan_dense>(call, problem);
  if (!plan) return;

  job.schedule = plan->schedule;
  matmul_family(plan->choice).dense.launch(call, *plan, {a_matrix, b_matrix, job});
}

}  // namespace

const Operation kDenseMatmul{"jax_fmha_dense_product", kDenseOperands, false, field_names<DenseAttributes>(),
                             dense_gemm};

}  // namespace fmha
