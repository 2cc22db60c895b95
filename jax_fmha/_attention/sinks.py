"""The sinks' part in the derivatives. It needs only each row's results, so every back end shares it."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.extras import Extras
from jax_fmha._attention.padding import fill_past
from jax_fmha._attention.saved import Saved, weights_from


def logits(query: Array, extras: Extras) -> Array:
    """Each row's log-sum-exp before it sees a key: [..., T, N]."""
    if extras.sinks is None:
        return jnp.full(query.shape[:-1], -jnp.inf, jnp.float32)
    by_row = jnp.broadcast_to(extras.sinks[..., None, :], query.shape[:-1])
    return fill_past(extras.query_lengths, by_row, -jnp.inf)


def tangent(saved: Saved, d_sinks: Array) -> tuple[Array, Array]:
    """What the sinks add to the tangents of the output and the residual. JAX transposes it."""
    weights = weights_from(logits(saved.query, saved.extras), saved.residual, saved.remainder)
    # Transposed, this fill stops the cotangents of rows past the length.
    d_residual = fill_past(saved.extras.query_lengths, weights * d_sinks[..., None, :])
    d_output = -d_residual[..., None] * saved.output.astype(jnp.float32)
    return d_output.astype(saved.output.dtype), d_residual
