"""A flat batch: the examples of the last batch dim share one array of rows, which has size 1 on that dim.

An example's rows are from its entry in `query_starts` up to that in `query_lengths`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.sharding import Named


def owned_rows(arrays: Named) -> Array:
    """Bools [..., B, tokens]."""
    starts, ends = arrays["query_starts"][..., None], arrays["query_lengths"][..., None]
    rows = lax.broadcasted_iota(
        jnp.int32, (*(1,) * (starts.ndim - 1), arrays["query"].shape[-3]), starts.ndim - 1
    )
    return (starts <= rows) & (rows < ends)


def merged(x: Array, owned: Array, fill: float) -> Array:
    """Takes each row of [..., B, tokens, ...] from the example that owns it, or fills it if none does."""
    axis, owned = owned.ndim - 2, jnp.expand_dims(owned, range(owned.ndim, x.ndim))
    total = jnp.where(owned, x, 0).sum(axis, keepdims=True)
    return jnp.where(owned.any(axis, keepdims=True), total, fill)
