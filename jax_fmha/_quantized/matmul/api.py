"""The public `quantized_matmul`, and its argument checks."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._core.backends import (
    Implementation,
    check_implementation,
    current_precision,
    implementation_for,
)
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import varying_alike
from jax_fmha._quantized import checks
from jax_fmha._quantized.matmul import cuda
from jax_fmha._quantized.matmul.operands import Operands, Options
from jax_fmha._quantized.matmul.primitive import matmul
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight


def quantized_matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `x @ dequantize(w) + bias`, accumulated in float32 and rounded once.

    Args:
        x: `[..., in]`; float16 or bfloat16. float32 and float64 work too, but have no kernel: XLA
            multiplies them by decoded slabs of the weight. float64 is accumulated in float64.
        w: one weight, `[in, out]`. Use `jax.vmap` or `jax.lax.scan` over a stack of them.
        bias: `[out]`; any of these floats.
        implementation: as in `attention`. `"cuda"` runs the kernels however many rows x has.

    Returns:
        `[..., out]`, in x's dtype.

    Raises:
        TypeError, ValueError: for a bad argument.
    """
    x, w = checks.float_array("x", x), checked_weight("w", w)
    check_implementation(implementation)
    if len(w.shape) != 2:
        raise ValueError(f"w must have shape [in, out], but got {w.shape}; use jax.vmap over a stack")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"x must have shape [..., {w.shape[0]}] for a weight {w.shape}, but got {x.shape}")
    if bias is not None:
        bias = checks.float_array("bias", bias)
        if bias.shape != w.shape[1:]:
            raise ValueError(
                f"bias must have shape {w.shape[1:]} for a weight {w.shape}, but got {bias.shape}"
            )
        bias = bias.astype(sum_dtype(x.dtype)) if bias.dtype == jnp.float64 else bias
    precision = current_precision(None) if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    operands = varying_alike(Operands(x, w.codes, w.scales, w.offsets, w.table, bias))
    options = Options(precision, implementation_for("x", x.dtype, implementation), w.layout, transposed=False)
    return _run(operands, options)


@one_program("options")
def _run(operands: Operands, options: Options) -> Array:
    if options.needs_cuda and operands.x.size != 0 and options.n:
        cuda.check_supported(operands, options)  # Raises at trace time, not when lowering.
    return matmul(operands, options)
