"""The derivatives that need only each row's results, which every back end therefore shares."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention.autodiff.saved import Saved, weights_from
from jax_fmha._attention.extras import Extras
from jax_fmha._attention.xla.padding import fill_past
from jax_fmha._core.sharding import Shape


def logits(rows: Shape, dtype: np.dtype, extras: Extras) -> Array:
    """Each row's log-sum-exp before it sees a key. `rows` is [..., T, N]."""
    if extras.sinks is None:
        return jnp.full(rows, -jnp.inf, dtype)
    return fill_past(extras.query_lengths, jnp.broadcast_to(extras.sinks[..., None, :], rows), -jnp.inf)


def weights(saved: Saved) -> Array:
    return weights_from(
        logits(saved.residual.shape, saved.residual.dtype, saved.extras), saved.residual, saved.remainder
    )


def _scaled(saved: Saved, factors: Array) -> Array:
    return (factors[..., None] * saved.output.astype(factors.dtype)).astype(saved.output.dtype)


def tangent(saved: Saved, d_sinks: Array) -> tuple[Array, Array]:
    """What the sinks add to the tangents of the output and the residual. `d_sinks` is [..., T|1, N]. JAX
    transposes it."""
    # Transposed, this fill stops the cotangents of rows past the length.
    d_residual = fill_past(saved.extras.query_lengths, weights(saved) * d_sinks)
    return _scaled(saved, -d_residual), d_residual


def row_bias_tangent(saved: Saved, d_bias: Array) -> tuple[Array, Array]:
    """Likewise for a bias that is the same for all of a row's keys, which moves them only against the sink.
    Summed over the keys, its gradient would be the rounding errors of terms that cancel."""
    shift = jnp.where(saved.residual == -jnp.inf, 0, d_bias.squeeze(-1).mT.astype(saved.residual.dtype))
    return _scaled(saved, weights(saved) * shift), (1 - weights(saved)) * shift
