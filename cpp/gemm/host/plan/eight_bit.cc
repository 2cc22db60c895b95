#include "gemm/host/plan/eight_bit.h"

namespace fmha {
namespace {

using Rounded = RoundedOperands;

i64 weights_of(const QuantizedProblem& p) { return p.batches * std::max<i64>(p.groups, 1); }

bool has_column_scales(const QuantizedProblem& p) { return eight_bit_dtype(p) == DType::kInt8; }

int column_bytes(const QuantizedProblem& p) { return has_column_scales(p) ? 2 * sizeof(float) : 0; }

}  // namespace

std::string obstacle_to_8_bits(const QuantizedProblem& p, bool knows_m) {
  constexpr int kLeastRows = 96;
  const WeightFormat format = p.format();
  if (p.transposed) return "gradients are not rounded";
  if (format.bits == 8 && format.has_table()) return "a table of 256 takes longer to decode than 8 bits save";
  // GGUF's 5-bit and 6-bit types load as such weights, and would lose their last digits to a common scale.
  if (format.bits == 8 && format.is_integer() && format.block_size < 64)
    return "8-bit integers need blocks of 64 inputs or more";
  if (p.k > Rounded::kMostK) return "the weight has more than 65,536 inputs";
  if (knows_m && p.usual_rows() < kLeastRows && !forces_8_bits(p))
    return "with so few rows, reading the weight takes most of the time";
  return "";
}

bool forces_8_bits(const QuantizedProblem& p) { return p.forced == kSm90.name; }

DType eight_bit_dtype(const QuantizedProblem& p) {
  // With smaller blocks, scaling the sums of FP8 MMAs is far slower than rounding the weight to int8.
  const bool has_large_blocks = p.format().scale_granularity() >= Rounded::kMultipleK;
  // With a skew, a stage's outputs have their scales in different rows, and the FP8 loop reads only the
  // first.
  return p.codec == Codec::kFp8 && has_large_blocks && p.skew == 0 ? DType::kFloat8E4M3 : DType::kInt8;
}

Size rounded_bytes(const QuantizedProblem& p, Size x_rows, Size weights) {
  return weights * (i64(Rounded::padded_n(p.n)) * column_bytes(p)) +
         x_rows * (Rounded::padded_k(p.k) + sizeof(RowScale));
}

i64 rounded_bytes(const QuantizedProblem& p) {
  return rounded_bytes(p, p.x_batches * p.m, weights_of(p)).value;
}

RoundedOperands rounded_operands(const QuantizedProblem& p, char* scratch) {
  char* x = scratch + weights_of(p) * Rounded::padded_n(p.n) * column_bytes(p);
  return {x, reinterpret_cast<RowScale*>(x + p.x_batches * p.m * Rounded::padded_k(p.k)),
          reinterpret_cast<float*>(scratch), has_column_scales(p) ? int(weights_of(p)) : 0};
}

KernelPlan plan_rounding(const QuantizedProblem& p, const Target& target) {
  constexpr int kUsualRuns = 2, kMostThreads = 512;
  const int runs = Rounded::padded_k(p.k) / Rounded::kRunColumns;
  const int each = greatest(ceil_div(runs, kMostThreads), kUsualRuns);
  const int warps = ceil_div(runs, each * kWarpSize);
  const RoundingConfig config{p.dtype, eight_bit_dtype(p), p.format(), warps * kWarpSize, each, p.batch_runs};
  const i64 column_warps =
      has_column_scales(p) * weights_of(p) * (Rounded::padded_n(p.n) / Rounded::kWarpOutputs);
  return instantiate(
      {"quantized_matmul_rounding", "gemm/codecs/rounding.h", "RoundOperands", source_of(config)}, target,
      (column_warps + warps - 1) / warps + p.x_batches * p.m, config.threads, warps * 2 * sizeof(float));
}

}  // namespace fmha
