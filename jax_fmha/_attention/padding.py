"""Keeps what lies past a length, which may be NaN, from reaching anything."""

import jax.numpy as jnp
from jax import Array, lax


def fill_past(lengths: Array | None, x: Array, fill: float = 0) -> Array:
    """`lengths` is [...], and `x` is [..., length] with any dims after that."""
    if lengths is None:
        return x
    indices = lax.broadcasted_iota(jnp.int32, x.shape, lengths.ndim)
    return jnp.where(indices < jnp.expand_dims(lengths, range(lengths.ndim, x.ndim)), x, fill)
