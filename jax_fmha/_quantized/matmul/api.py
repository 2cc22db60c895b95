"""The public `quantized_matmul` and `quantized_ragged_dot`, and their argument checks."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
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
from jax_fmha._quantized.weight import QuantizedWeight, arrays_of, checked_weight

Precision = Literal["8bit"] | None


def quantized_matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    bias: ArrayLike | None = None,
    *,
    precision: Precision = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `x @ dequantize(w) + bias`, accumulated in float32 and rounded once.

    Args:
        x: `[..., in]`; float16 or bfloat16. float32 and float64 work too, but have no kernel: XLA multiplies
            them by decoded slabs of the weight. float64 is accumulated in float64.
        w: one weight, `[in, out]`. Use `jax.vmap` or `jax.lax.scan` over a stack of them.
        bias: floats `[out]`.
        precision: `"8bit"` rounds each row of x to 8 bits, and multiplies in 8 bits, where the GPU, the
            format and the size gain by it. `explain` says whether they do. Derivatives are as without it.
        implementation: as in `attention`. `"cuda"` runs the kernels however many rows x has, and
            `"cuda:sm90"` also takes `precision="8bit"` at any size.

    Returns:
        `[..., out]`, in x's dtype.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or a size beyond the kernels' limits.

    Example:
        ```python
        w = jax_fmha.quantize(jnp.ones((512, 256)), "int4")
        y = jax_fmha.quantized_matmul(jnp.ones((8, 512), jnp.bfloat16), w)
        ```
    """
    x, w = checks.float_array("x", x), checked_weight("w", w)
    check_implementation(implementation)
    if len(w.shape) != 2:
        raise ValueError(f"w must have shape [in, out], but got {w.shape}; use jax.vmap over a stack")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"x must have shape [..., {w.shape[0]}] for a weight {w.shape}, but got {x.shape}; a weight is "
            "[in, out], so transpose one of PyTorch's before you quantize it"
        )
    return _checked_matmul(x, w, None, bias, precision, implementation)


def quantized_ragged_dot(
    x: ArrayLike,
    w: QuantizedWeight,
    group_sizes: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: Precision = None,
    implementation: Implementation | None = None,
) -> Array:
    """`jax.lax.ragged_dot` for quantized experts: multiplies each group of rows by its own weight.

    Rows past the last group give zeros. An empty group's weight is not read.

    Args:
        x: `[M, in]`, with its rows sorted by group. Its dtypes are as in `quantized_matmul`.
        w: a stack `[G, in, out]`.
        group_sizes: ints `[G]`, which may be traced. In a JAX array, a negative size counts as 0, and the
            groups are cut off at row M.
        bias: floats `[G, out]`.
        precision: None or `"8bit"`, as in `quantized_matmul`.
        implementation: as in `quantized_matmul`.

    Returns:
        `[M, out]`, in x's dtype.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or a size beyond the kernels' limits.
    """
    x, w = checks.float_array("x", x), checked_weight("w", w)
    check_implementation(implementation)
    if len(w.shape) != 3:
        remedy = "quantized_matmul for one weight" if len(w.shape) == 2 else "jax.vmap over further dims"
        raise ValueError(f"w must have shape [G, in, out], but got {w.shape}; use {remedy}")
    if x.shape[1:] != w.shape[1:2]:
        raise ValueError(
            f"x must have shape [M, {w.shape[1]}] for a weight {w.shape}, but got {x.shape}; flatten x's "
            "batch dims, and check that each weight is [in, out]"
        )
    return _checked_matmul(
        x, w, _checked_sizes(group_sizes, w.shape[0], x.shape[0]), bias, precision, implementation
    )


def _checked_sizes(given: Any, count: int, m: int) -> Array:
    on_device = any(isinstance(x, Array) for x in jax.tree.leaves(given))
    sizes = jnp.asarray(given) if on_device else np.asarray(given)
    if sizes.dtype.kind not in "iu" and sizes.size:
        raise TypeError(f"group_sizes must be ints, but got {sizes.dtype}; cast them with .astype(jnp.int32)")
    if sizes.shape != (count,):
        raise ValueError(
            f"group_sizes must have shape ({count},), one for each weight, but got {sizes.shape}; count the "
            f"rows with jnp.bincount(experts, length={count})"
        )
    if not on_device and ((sizes < 0).any() or (isinstance(m, int) and sum(sizes.tolist()) > m)):
        raise ValueError(
            f"group_sizes must be at least 0 and sum to at most x's {m} rows, but got {sizes}; give each "
            "group's size, not its start or end"
        )
    if on_device and not np.can_cast(sizes.dtype, np.int32):
        sizes = jnp.clip(sizes, 0, np.iinfo(np.int32).max)
    return jnp.asarray(sizes, np.int32)


def _checked_matmul(
    x: Array,
    w: QuantizedWeight,
    sizes: Array | None,
    bias: Any,
    precision: Any,
    implementation: Implementation | None,
) -> Array:
    eight_bit = checks.is_8bit(precision)
    if bias is not None:
        bias = checks.float_array("bias", bias)
        if bias.shape != (shape := (*w.shape[:-2], w.shape[-1])):
            raise ValueError(
                f"bias must have shape {shape} for a weight {w.shape}, but got {bias.shape}; give one value "
                "for each output, or add it to the result"
            )
        bias = bias.astype(sum_dtype(x.dtype)) if bias.dtype == jnp.float64 else bias
    precision = current_precision(None) if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    implementation = implementation_for("x", x.dtype, implementation)
    operands = varying_alike(Operands(x, **arrays_of(w), group_sizes=sizes, bias=bias))
    return _run(
        operands,
        Options(precision, implementation, w.format, w.layout, transposed=False, eight_bit=eight_bit),
    )


@one_program("options")
def _run(operands: Operands, options: Options) -> Array:
    x = operands.x
    operands = operands._replace(x=x[None] if operands.is_ragged else x)
    if options.needs_cuda:
        cuda.check_supported(operands, options)  # Raises at trace time, not when lowering.
    y = matmul(operands, options)
    return y[0] if operands.is_ragged else y
