"""The dense product in plain JAX."""

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._gemm.operands import Options
from jax_fmha._sharding import Named


def product(arrays: Named, options: Options) -> Array:
    a, b, working = arrays["a"], arrays["b"], options.working_dtype(arrays["a"].dtype)
    result = jnp.matmul(
        a.mT if options.transpose_a else a,
        b.mT if options.transpose_b else b,
        precision=options.precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else working,
    ).astype(working)
    result = result * arrays.get("row_scales", 1) * arrays.get("column_scales", 1)
    if "c" in arrays:
        result += arrays["beta"] * arrays["c"].astype(working)
    return result.astype(options.out_dtype)
