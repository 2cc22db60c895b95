// The quantized matmul's operand table and handler.
#include "gemm/host/matrix_batch.h"
#include "gemm/host/plan/eight_bit.h"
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
    {.name = "bias", .axes = "1N", .dtype = "any", .broadcasts = true},
    {.name = "zero_points",
     .axes = "?W",
     .dtype = "uint8",
     .broadcasts = true,
     .announced_by = "has_zero_points"},
    {.name = "output_scales",
     .axes = "1W",
     .dtype = "float32",
     .broadcasts = true,
     .announced_by = "has_output_scales"},
    {.name = "group_sizes",
     .axes = "11",
     .dtype = "int32",
     .broadcasts = true,
     .announced_by = "has_group_sizes"},
    {.name = "group_starts",
     .axes = "11",
     .dtype = "int32",
     .broadcasts = true,
     .announced_by = "has_group_starts"},
    // With it, a second result holds x, or the transpose's y, in the stored order.
    {.name = "input_order",
     .axes = "1I",
     .dtype = "int32",
     .broadcasts = true,
     .announced_by = "has_input_order"}};
using Given = Operands<kQuantizedOperands>;

struct QuantizedAttributes {
  int64_t bits, block_size, skew;
  bool transposed, float_codes, eight_bit;
  std::string_view forced;
  FMHA_FIELDS(QuantizedAttributes, bits, block_size, skew, transposed, float_codes, eight_bit, forced);
};

// Also gives the extras that it takes.
std::pair<Codec, const Array*> codec_of(Given given, const QuantizedAttributes& options) {
  const Array &offsets = given["offsets"], &zero_points = given["zero_points"],
              &output_scales = given["output_scales"];
  const bool has_table = given["table"].present();
  require(has_table + offsets.present() + zero_points.present() + options.float_codes <= 1 &&
              (!output_scales.present() || (options.float_codes && options.bits == 4)) &&
              (!offsets.present() || offsets.known_type == given["scales"].known_type),
          "no format has this combination of arrays");
  if (offsets.present()) return {Codec::kOffsets, &offsets};
  if (zero_points.present()) return {Codec::kZeroPoints, &zero_points};
  if (output_scales.present()) return {Codec::kNvfp4, &output_scales};
  const Array& absent = offsets;
  if (options.float_codes) return {options.bits == 4 ? Codec::kMxfp4 : Codec::kFp8, &absent};
  return {has_table ? Codec::kTable : Codec::kInteger, &absent};
}

// Those of y, but that the last counts the groups of a ragged matmul.
std::vector<i64> batch_dims(Given given, const Array& y) {
  std::vector<i64> dims(y.batch(2).begin(), y.batch(2).end());
  if (const Array &sizes = given["group_sizes"], &starts = given["group_starts"]; sizes.present()) {
    require(!dims.empty() && dims.back() == 1 && (!starts.present() || starts.dims == sizes.dims),
            "the shapes of a ragged matmul's arrays do not agree");
    dims.back() = sizes.last(3);
  }
  return dims;
}

void quantized_matmul(Call& call) {
  const auto options = call.attributes<QuantizedAttributes>();
  const Given given{call.operands};
  const Array &x = given["x"], &codes = given["codes"], &scales = given["scales"], &table = given["table"],
              &bias = given["bias"], &sizes = given["group_sizes"], &order = given["input_order"];
  const Array &y = call.results.at(0), &scratch = call.results.at(1 + order.present());
  const Array& in_order = call.results[order.present()];
  const std::vector<i64> dims = batch_dims(given, y);
  // The kernels read within these shapes, so no other mistake in them can take a read out of bounds.
  call.check_operands(kQuantizedOperands, dims,
                      {{'M', y.last(2)},
                       {'N', y.last(1)},
                       {'I', (options.transposed ? y : x).last(1)},
                       {'L', options.bits == 4 ? 16 : 256}});
  const auto [codec, extras] = codec_of(given, options);
  MatrixBatch batch(dims);
  QuantizedJob job{.m = int(y.last(2)),
                   .n = int(y.last(1)),
                   .k = int(x.last(1)),
                   .operands = {batch.add(x), batch.add(codes), batch.add(scales), batch.add(*extras)},
                   .table = table.as<float>(),
                   .bias = bias.as(),
                   .y = y.rows_to_write<u16>(0),
                   .split_k_partials = scratch.rows_to_write<AccumVector>(0),
                   .bias_dtype = bias.present() ? bias.dtype() : DType::kFloat32,
                   .table_batches = batch.add(table).batches,
                   .bias_batches = batch.add(bias).batches,
                   .groups = {sizes.as<int>(), given["group_starts"].as<int>(), batch.add(sizes).batches,
                              sizes.present() ? int(dims.back()) : 0}};
  ReorderJob reorder{.order = batch.add(order)};
  if (order.present()) {
    u16* between = in_order.rows_to_write<u16>(batch.size() * job.m * reorder.order.columns * sizeof(u16));
    reorder.from = batch.add(in_order), reorder.to = between;
    options.transposed ? std::swap(reorder.to, job.y) : std::swap(reorder.from, job.operands.x);
  }
  const QuantizedProblem problem{.dtype = x.dtype(),
                                 .batches = MatrixBatch(y).size(),
                                 .m = y.last(2),
                                 .n = y.last(1),
                                 .k = x.last(1),
                                 .groups = job.groups.count,
                                 .codec = codec,
                                 .bits = int(options.bits),
                                 .scale_dtype = scales.value_bytes == 1 ? DType::kInt8 : scales.dtype(),
                                 .block_size = options.block_size,
                                 .skew = options.skew,
                                 .transposed = options.transposed,
                                 .has_order = order.present(),
                                 .eight_bit = options.eight_bit,
                                 .x_batches = job.operands.x.batches.batches(),
                                 .forced = std::string(options.forced),
                                 .batch_runs = batch.runs(),
                                 .scratch_bytes = scratch.bytes(),
                                 .misaligned = call.misaligned({&x, &codes, &scales, extras}, {&order})};
  if (call.dry_run && !call.is_symbolic()) call.dry_run->scratch_bytes = quantized_scratch_bytes(problem);
  if (call.dry_run && call.is_symbolic() && problem.eight_bit && obstacle_to_8_bits(problem, false).empty()) {
    const Size weights = y.batch_size(2) * (sizes.present() ? sizes.last_size(3) : 1);
    call.dry_run->scratch_bytes = rounded_bytes(problem, (order.present() ? y : x).batch_size(1), weights);
  }
  const QuantizedPlan* plan = plan_to_launch<plan_quantized>(call, problem);
  if (!plan) return;

  require(codes.last(1) % 16 == 0 && problem.k % 8 == 0, "the rows of x and of the codes must be padded");
  job.schedule = plan->schedule, job.k_splits = plan->k_splits, job.halved = plan->halved;
  if (plan->reorder && !options.transposed) launch(*plan->reorder, call.stream, reorder);
  if (plan->rounding) {
    job.rounded = rounded_operands(problem, scratch.rows_to_write<char>(rounded_bytes(problem)));
    launch(*plan->rounding, call.stream, job);
    job.operands.x.data = job.rounded.x, job.operands.x.columns = RoundedOperands::padded_k(job.k);
  }
  matmul_family(plan->choice).quantized.launch(call, *plan, job);
  if (plan->reorder && options.transposed) launch(*plan->reorder, call.stream, reorder);
}

}  // namespace

const Operation kQuantizedMatmul{"jax_fmha_quantized_product", kQuantizedOperands, false,
                                 field_names<QuantizedAttributes>(), quantized_matmul};

}  // namespace fmha
