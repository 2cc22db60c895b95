#include "gemm/host/quantized_launch.h"

#include "host/launch.h"

namespace fmha {

void launch_product(const QuantizedProblem& problem, const QuantizedPlan& plan, const ProductArrays& arrays,
                    runtime::Stream stream) {
  const QuantizedJob job{
      .operands = {arrays.x.global(), arrays.codes.global(), arrays.scales.global(), arrays.offsets.global()},
      .table = static_cast<const float*>(arrays.table.data),
      .bias = arrays.bias.data,
      .y = static_cast<u16*>(arrays.y),
      .split_k_partials = static_cast<float*>(arrays.scratch),
      .bias_dtype = arrays.bias_dtype,
      .table_batches = arrays.table.batches,
      .bias_batches = arrays.bias.batches,
      .batches = int(problem.batches),
      .m = int(problem.m),
      .n = int(problem.n),
      .k = int(problem.k),
      .k_splits = plan.k_splits};
  if (plan.choice.family == &kSm90) {
    const auto mapped = [](const Matrices& array, Box box) {
      return array.data ? array.mapped(box) : MappedMatrix{};
    };
    const QuantizedTiling& tiling = plan.tiling;
    // TMA brings no more rows than x has. What the others hold reaches only tokens that are not stored.
    Box x_box = tiling.x_box();
    x_box.rows = least(x_box.rows, job.m);
    launch(plan.product, stream,
           Sm90QuantizedParams{
               {mapped(arrays.x, x_box), mapped(arrays.codes, tiling.code_box()),
                mapped(arrays.scales, tiling.scale_box()), mapped(arrays.offsets, tiling.scale_box())},
               job});
  } else {
    launch(plan.product, stream, job);
  }
  if (plan.split_k_reduce) launch(*plan.split_k_reduce, stream, job);
}

}  // namespace fmha
