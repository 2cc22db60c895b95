"""The dense product in plain JAX."""

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._gemm.operands import Options, sum_dtype
from jax_fmha._sharding import Named


def product(arrays: Named, options: Options) -> Array:
    a, b = arrays["a"], arrays["b"]
    sums = jnp.matmul(
        a.mT if options.transpose_a else a,
        b.mT if options.transpose_b else b,
        precision=options.precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=sum_dtype(a.dtype),
    )
    return finished(sums, arrays, options)


def finished(sums: Array, arrays: Named, options: Options) -> Array:
    """Scaled, with c added, and rounded."""
    working = options.working_dtype(sums.dtype)
    result = sums.astype(working) * arrays.get("row_scales", 1) * arrays.get("column_scales", 1)
    if "c" in arrays:
        result += arrays["beta"] * arrays["c"].astype(working)
    return result.astype(options.out_dtype)
