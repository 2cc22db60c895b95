"""What lies past the end of a sequence."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def fill_past(lengths: Array | None, x: Array, fill: float = 0) -> Array:
    """So that NaN there reaches nothing. `lengths` is [...], and `x` is [..., length, ...]."""
    if lengths is None:
        return x
    indices = lax.broadcasted_iota(jnp.int32, x.shape, lengths.ndim)
    return jnp.where(indices < jnp.expand_dims(lengths, range(lengths.ndim, x.ndim)), x, fill)


def resized(x: Array, axis: int, size: int) -> Array:
    """Cut short or padded with zeros. Which of the two need not be known, as with symbolic sizes."""
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = 0, size - x.shape[axis], 0
    return lax.pad(x, np.zeros((), x.dtype), edges)
