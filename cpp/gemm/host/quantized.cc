// The quantized matmul's operand table and handler.
#include "gemm/host/matrix_batch.h"
#include "gemm/host/plan/family.h"
#include "host/launch.h"
#include "host/operations.h"

namespace fmha {
namespace {

constexpr Operand kQuantizedOperands[] = {
    {.name = "x", .axes = "MK", .dtype = "first", .required = true, .broadcasts = true},
    {.name = "codes", .axes = "?W", .dtype = "uint8", .required = true, .broadcasts = true},
    {.name = "scales", .axes = "?W", .dtype = "any", .required = true, .broadcasts = true},
    {.name = "offsets", .axes = "?W", .dtype = "any", .broadcasts = true},
    {.name = "table", .axes = "1L", .dtype = "float32", .broadcasts = true},
    {.name = "bias", .axes = "1N", .dtype = "any", .broadcasts = true}};

struct QuantizedAttributes {
  int64_t bits, block_size, skew;
  bool transposed;
  std::string_view forced;
  FMHA_FIELDS(QuantizedAttributes, bits, block_size, skew, transposed, forced);
};

void quantized_matmul(Call& call) {
  const auto options = call.attributes<QuantizedAttributes>();
  const Operands<kQuantizedOperands> given{call.operands};
  const Array &x = given["x"], &codes = given["codes"], &scales = given["scales"],
              &offsets = given["offsets"], &table = given["table"], &bias = given["bias"];
  const Array &y = call.results.at(0), &scratch = call.results.at(1);
  // The kernels read within these shapes, so no other mistake in them can take a read out of bounds.
  call.check_operands(kQuantizedOperands, y.batch(2),
                      {{'M', y.last(2)}, {'N', y.last(1)}, {'L', options.bits == 4 ? 16 : 256}});
  MatrixBatch batch(y);
  QuantizedJob job{.operands = {batch.add(x), batch.add(codes), batch.add(scales), batch.add(offsets)},
                   .table = table.as<float>(),
                   .bias = bias.as(),
                   .y = y.rows_to_write<u16>(0),
                   .split_k_partials = scratch.rows_to_write<float>(0),
                   .bias_dtype = bias.dtype(),
                   .table_batches = batch.add(table).batches,
                   .bias_batches = batch.add(bias).batches,
                   .batches = int(batch.size()),
                   .m = int(y.last(2)),
                   .n = int(y.last(1)),
                   .k = int(x.last(1))};
  const QuantizedProblem problem{.dtype = x.dtype(),
                                 .batches = batch.size(),
                                 .m = y.last(2),
                                 .n = y.last(1),
                                 .k = x.last(1),
                                 .bits = int(options.bits),
                                 .has_table = table.present(),
                                 .has_offsets = offsets.present(),
                                 .scale_dtype = scales.dtype(),
                                 .block_size = options.block_size,
                                 .skew = options.skew,
                                 .transposed = options.transposed,
                                 .forced = std::string(options.forced),
                                 .batch_runs = batch.runs(),
                                 .scratch_bytes = scratch.bytes(),
                                 .misaligned = call.misaligned({&x, &codes, &scales, &offsets})};
  if (call.dry_run && !call.is_symbolic()) call.dry_run->scratch_bytes = quantized_scratch_bytes(problem);
  const QuantizedPlan* plan = plan_to_launch<plan_quantized>(call, problem);
  if (!plan) return;

  require(codes.last(1) % 16 == 0 && problem.k % 8 == 0, "the rows of x and of the codes must be padded");
  job.k_splits = plan->k_splits;
  matmul_family(plan->choice).quantized.launch(call, *plan, job);
}

}  // namespace

const Operation kQuantizedMatmul{"jax_fmha_quantized_product", kQuantizedOperands, false,
                                 field_names<QuantizedAttributes>(), quantized_matmul};

}  // namespace fmha
