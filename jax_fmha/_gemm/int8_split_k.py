"""Split-K for an int8 gemm with a float result, whose int32 accumulators could overflow."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.sharding import Named
from jax_fmha._gemm import portable
from jax_fmha._gemm.operands import Options, without_epilogue

_ALIGNMENT = 16  # The kernels' widest copy.
_MAX_K = 2**31 // 128**2 - _ALIGNMENT


def may_overflow(arrays: Named, options: Options) -> bool:
    """A symbolic K may, unless its constraints bound it."""
    if arrays["a"].dtype != jnp.int8 or options.out_dtype == jnp.int32:
        return False
    return jax.core.max_dim(options.sizes(arrays)[2], _MAX_K) != _MAX_K


def matmul(backend: Callable[[Named, Options], Array], arrays: Named, options: Options) -> Array:
    """The splits of K become a batch dim, and are reduced in float32."""
    k = options.sizes(arrays)[2]
    splits = k // _MAX_K + 1
    size = (k // (splits * _ALIGNMENT) + 1) * _ALIGNMENT

    def cut(x: Array, axis: int) -> Array:
        axis %= x.ndim
        padding = [(0, splits * size - k if i == axis else 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, jnp.int8(0), padding).reshape(*x.shape[:axis], splits, size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, -3)

    split = {"a": cut(arrays["a"], -1 - options.transpose_a), "b": cut(arrays["b"], -2 + options.transpose_b)}
    acc = backend(*without_epilogue(split, options, jnp.dtype(jnp.float32)))
    return portable.epilogue(acc.sum(-3), arrays, options)
