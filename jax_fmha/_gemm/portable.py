"""`gemm` in plain JAX."""

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named
from jax_fmha._gemm.operands import FLOAT8, Options


def matmul(arrays: Named, options: Options) -> Array:
    a = arrays["a"].mT if options.transpose_a else arrays["a"]
    b = arrays["b"].mT if options.transpose_b else arrays["b"]
    if a.dtype == jnp.int8:
        acc = lax.platform_dependent(a, b, cuda=_widened_dot, default=_dot)
    elif a.dtype.name in FLOAT8:
        # The barrier stops XLA from narrowing back to FP8, whose sums keep few bits on a GPU.
        acc = _dot(*lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))))
    else:
        acc = _dot(a, b, options.precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT)
    return epilogue(acc, arrays, options)


def _dot(a: Array, b: Array, precision: lax.PrecisionLike = lax.Precision.DEFAULT) -> Array:
    return jnp.matmul(a, b, precision=precision, preferred_element_type=sum_dtype(a.dtype))


def _widened_dot(a: Array, b: Array) -> Array:
    """Some of XLA's untuned int8 kernels give wrong results. The barrier stops it narrowing back to int8."""
    return jnp.matmul(*lax.optimization_barrier((a.astype(jnp.int32), b.astype(jnp.int32))))


def epilogue(acc: Array, arrays: Named, options: Options) -> Array:
    dtype = options.epilogue_dtype(acc.dtype)
    result = acc.astype(dtype) * arrays.get("row_scales", 1) * arrays.get("column_scales", 1)
    if "c" in arrays:
        result += arrays["beta"] * arrays["c"].astype(dtype)
    return result.astype(options.out_dtype)
