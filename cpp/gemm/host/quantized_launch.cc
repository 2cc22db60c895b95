#include "gemm/host/quantized_launch.h"

#include "host/launch.h"

namespace fmha {

void launch_product(const ProductProblem& problem, const ProductPlan& plan, const ProductArrays& arrays,
                    runtime::Stream stream) {
  const GemmJob job{
      .operands = {arrays.x.global(), arrays.codes.global(), arrays.scales.global(), arrays.offsets.global()},
      .table = static_cast<const float*>(arrays.table.data),
      .bias = arrays.bias.data,
      .y = static_cast<u16*>(arrays.y),
      .partial_sums = static_cast<float*>(arrays.scratch),
      .bias_dtype = arrays.bias_dtype,
      .table_batches = arrays.table.batches,
      .bias_batches = arrays.bias.batches,
      .batches = int(problem.batches),
      .tokens = int(problem.tokens),
      .results = int(problem.results),
      .depth = int(problem.depth),
      .parts = plan.parts};
  if (plan.choice.family == &kSm90) {
    const auto mapped = [](const Matrices& array, Box box) {
      return array.data ? array.mapped(box) : MappedMatrix{};
    };
    const GemmTiling& tiling = plan.tiling;
    // TMA brings no more rows than x has. What the others hold reaches only tokens that are not stored.
    Box x_box = tiling.x_box();
    x_box.rows = least(x_box.rows, job.tokens);
    launch(plan.product, stream,
           Sm90GemmParams{
               {mapped(arrays.x, x_box), mapped(arrays.codes, tiling.code_box()),
                mapped(arrays.scales, tiling.scale_box()), mapped(arrays.offsets, tiling.scale_box())},
               job});
  } else {
    launch(plan.product, stream, job);
  }
  if (plan.sum_parts) launch(*plan.sum_parts, stream, job);
}

}  // namespace fmha
