// A warpgroup's asynchronous GEMM, with M = 64.
#pragma once

#include "ptx/wgmma.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace fmha {

template <class Registers>
FMHA_DEVICE void fence_operand(Registers& tile) {
  if constexpr (requires { tile.x; }) {  // A view on shared memory has none.
#pragma unroll
    for (int i = 0; i < Registers::kSize; ++i) ptx::fence_operand(tile.x[i]);
  }
}

// ptxas would pack an operand just before its wgmma, and until then keep the floats, in twice the registers.
template <DType kType, int kColumns>
FMHA_DEVICE void compute_now(const RegisterOperand<kType, kColumns>& a) {
#pragma unroll
  for (int i = 0; i < a.kSize; i += 4) ptx::pretend_to_use(a.x + i);
}

// The descriptor of the `step`th MMA along K.
template <DType kType, bool kMnMajor, int kTileRows>
FMHA_DEVICE u64 step_descriptor(u32 address_over_16, int step) {
  const int k = fragment::mma_k(kType) * step;
  const int offset = swizzle::offset(kTileRows, kMnMajor ? k : 0, kMnMajor ? 0 : k, bytes_of(kType));
  return ptx::matrix_descriptor(address_over_16 + offset / 16, kTileRows * swizzle::kRowBytes);
}

template <int kN, DType kB, bool kMnMajorB, DType kA, int kK>
FMHA_DEVICE void mma_step(AccumOf<kB>* acc, const RegisterOperand<kA, kK>& a, u64 b, int step, bool add) {
  ptx::Wgmma<kN>::template run<kA, kB, kMnMajorB>(acc, a.x + 4 * step, b, add);
}

template <int kN, DType kB, bool kMnMajorB, DType kA, int kRows, int kColumns, int kTileRows,
          bool kTransposed>
FMHA_DEVICE void mma_step(AccumOf<kB>* acc, SharedView<kA, kRows, kColumns, kTileRows, kTransposed> a, u64 b,
                          int step, bool add) {
  static_assert((kTransposed ? kColumns : kRows) == fragment::kWarpgroupRows);
  const u64 descriptor = step_descriptor<kA, kTransposed, kTileRows>(a.address_over_16, step);
  ptx::Wgmma<kN>::template run<kA, kB, kTransposed, kMnMajorB>(acc, descriptor, b, add);
}

// Starts acc = a @ b, or acc += a @ b. Until `wait_for_mma`, the accumulator and both operands are in use.
// `then` may add further steps.
template <int kN, class A, DType kType, int kRows, int kColumns, int kTileRows, bool kTransposed,
          class... Then>
FMHA_DEVICE void start_mma(Accumulator<kN, AccumOf<kType>>& acc, const A& a,
                           SharedView<kType, kRows, kColumns, kTileRows, kTransposed> b, bool add = false,
                           Then... then) {
  static_assert((kTransposed ? kRows : kColumns) == kN);
  constexpr int kK = kTransposed ? kColumns : kRows;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kK / fragment::mma_k(kType); ++step) {
    const u64 descriptor = step_descriptor<kType, !kTransposed, kTileRows>(b.address_over_16, step);
    mma_step<kN, kType, !kTransposed>(acc.x, a, descriptor, step, add || step > 0);
  }
  (then(), ...);
  ptx::wgmma_commit();
}

// Waits for all GEMMs but the newest `kStillRunning`; `accs` are the accumulators that this completes.
template <int kStillRunning, class... Accs>
FMHA_DEVICE void wait_for_mma(Accs&... accs) {
  ptx::wgmma_wait<kStillRunning>();
  (fence_operand(accs), ...);
}

}  // namespace fmha
