// The quantized matmul's table and handler.
#include "gemm/host/quantized_launch.h"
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

void quantized_product(const Call& call) {
  const auto options = call.attributes<QuantizedAttributes>();
  const Array &x = call.operands.at(0), &codes = call.operands.at(1), &scales = call.operands.at(2),
              &offsets = call.operands.at(3), &table = call.operands.at(4), &bias = call.operands.at(5);
  const Array &y = call.results.at(0), &scratch = call.results.at(1);
  // The kernels read within these shapes, so no other mistake in them can take a read out of bounds.
  call.check_operands(kQuantizedOperands, y.batch(2),
                      {{'M', y.last(2)}, {'N', y.last(1)}, {'L', options.bits == 4 ? 16 : 256}});
  MatrixBatch batch(y);
  const ProductArrays arrays{batch.add(x),       batch.add(codes), batch.add(scales),
                             batch.add(offsets), batch.add(table), batch.add(bias),
                             bias.dtype(),       y.to_write(0),    scratch.to_write(0)};
  const QuantizedProblem problem{.dtype = x.dtype(),
                                 .batches = batch.size(),
                                 .m = y.last(2),
                                 .k = x.last(1),
                                 .n = y.last(1),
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
  if (call.dry_run && !call.is_symbolic()) call.dry_run->scratch_bytes = product_scratch_bytes(problem);
  const QuantizedPlan* plan = plan_to_launch<plan_product>(call, problem);
  if (!plan) return;

  require(codes.last(1) % 16 == 0 && problem.k % 8 == 0, "the rows of x and of the codes must be padded");
  launch_product(problem, *plan, arrays, call.stream);
}

}  // namespace

const Operation kQuantizedMatmul{"jax_fmha_quantized_product", kQuantizedOperands, false,
                                 field_names<QuantizedAttributes>(), quantized_product};

}  // namespace fmha
