#include "gemm/host/quantized_call.h"

#include <stdexcept>

#include "gemm/host/quantized_launch.h"
#include "host/launch.h"

namespace fmha {
namespace {

// The kernels read within these shapes, so no other mistake in them can take a read out of bounds.
void check_arrays(const ProductProblem& problem, const ProductArrays& arrays) {
  const auto fits = [&](const Matrices& array, i64 columns) {
    return !array.data || array.columns == columns;
  };
  const i64 width = arrays.codes.columns;
  if (!arrays.codes.data || !arrays.scales.data || !fits(arrays.x, problem.depth) ||
      !fits(arrays.scales, width) || !fits(arrays.offsets, width) || !fits(arrays.table, 1 << problem.bits) ||
      !fits(arrays.bias, problem.results) || arrays.x.rows != problem.tokens || width % 16 ||
      problem.depth % 8) {
    throw std::invalid_argument("the shapes of the product's operands do not agree");
  }
}

}  // namespace

void quantized_product(const Call& call, const ProductOptions& options) {
  const Array &x = call.operands.at(0), &codes = call.operands.at(1), &scales = call.operands.at(2),
              &offsets = call.operands.at(3), &table = call.operands.at(4), &bias = call.operands.at(5);
  const Array &y = call.results.at(0), &scratch = call.results.at(1);
  call.require_separate_results(6);
  MatrixBatch batch(y);
  const ProductArrays arrays{batch.add(x),       batch.add(codes), batch.add(scales),
                             batch.add(offsets), batch.add(table), batch.add(bias),
                             bias.dtype(),       y.aligned(),      scratch.aligned()};
  const ProductProblem problem{.dtype = x.dtype(),
                               .batches = batch.size(),
                               .tokens = y.last(2),
                               .depth = x.last(1),
                               .results = y.last(1),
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
                               .misaligned = call.misaligned({0, 1, 2, 3})};
  const ProductPlan& plan = planned<plan_product>(call, problem);
  if (call.only_loads) return;

  check_arrays(problem, arrays);
  launch_product(problem, plan, arrays, call.stream);
}

}  // namespace fmha
