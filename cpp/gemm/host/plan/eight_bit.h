// What precision="8bit" adds to a quantized matmul's plan, on any device.
#pragma once

#include "gemm/host/plan/quantized.h"
#include "host/size.h"

namespace fmha {

// Why the format or the shape rules out 8 bits, or "". With `knows_m` false, M is a symbol.
std::string obstacle_to_8_bits(const QuantizedProblem& problem, bool knows_m = true);

// Whether the call asks for 8 bits even where they are slower.
bool forces_8_bits(const QuantizedProblem& problem);

// Of the MMAs, and of the rounded x.
DType eight_bit_dtype(const QuantizedProblem& problem);

// The scratch memory for RoundedOperands. These count over all batches.
Size rounded_bytes(const QuantizedProblem& problem, Size x_rows, Size weights);
i64 rounded_bytes(const QuantizedProblem& problem);
RoundedOperands rounded_operands(const QuantizedProblem& problem, char* scratch);

KernelPlan plan_rounding(const QuantizedProblem& problem, const Target& target);

}  // namespace fmha
