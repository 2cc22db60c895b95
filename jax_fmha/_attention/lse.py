"""Arithmetic on each row's log-sum-exp (LSE), which every back end shares."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, Shape


def initial_lse(rows: Shape, arrays: Named) -> Array:
    """Before a row sees any key: its sink, or -inf. `rows` is [..., T, N]."""
    if "sinks" not in arrays:
        return jnp.full(rows, -jnp.inf, sum_dtype(arrays["query"].dtype))
    return fill_past(
        arrays.get("query_lengths"), jnp.broadcast_to(arrays["sinks"][..., None, :], rows), -jnp.inf
    )


def weights_from(scores: Array, lse: Array, lse_lo: Array | None = None) -> Array:
    """exp(scores - lse - lse_lo), and zeros for a row that has seen no key."""
    empty = lse == -jnp.inf
    exponents = scores - jnp.where(empty, 0, lse)
    return jnp.exp(exponents if lse_lo is None else exponents - jnp.where(empty, 0, lse_lo))


def delta_of(arrays: Named, options: Options) -> Array:
    """FlashAttention's delta, rowsum(dO * O) - dLSE. O is the output before dropout's scale."""
    dtype = arrays["lse"].dtype
    delta = (arrays["output"].astype(dtype) * arrays["d_output"].astype(dtype)).sum(-1) * options.kept_scale
    return delta - arrays["d_lse"] if "d_lse" in arrays else delta
