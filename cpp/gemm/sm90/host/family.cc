// The sm90 family's row.
#include "gemm/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {

MappedMatrix mapped(const GlobalMatrix& x, Box box) {
  if (!x.data) return {};
  return {runtime::make_tensor_map(x.data, {x.batches.batches(), x.rows, 1, x.columns}, box), x.batches};
}

const MatmulFamily kSm90Matmul{
    .family = &kSm90,
    .quantized = {sm90_quantized_verdict, plan_sm90_quantized, launch_sm90_quantized},
    .dense = {sm90_dense_verdict, plan_sm90_dense, launch_sm90_dense}};

}  // namespace fmha
