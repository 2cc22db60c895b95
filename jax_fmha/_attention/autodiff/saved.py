"""What the derivatives keep of a forward pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.extras import Extras
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.options import Options


class Saved(NamedTuple):
    query: Array
    key: Array
    value: Array
    extras: Extras
    output: Array  # The tangent and backward primitives take it before dropout's scale.
    residual: Array
    # What float32 lost of the residual. Beside scores of -1e9 that is the whole logarithm of the row's sum.
    remainder: Array


def extras_of(arrays: Mapping[str, Array]) -> Extras:
    fields: dict[str, Any] = {name: arrays.get(name) for name in Extras._fields}
    fields["tables"] = {name: arrays[name] for name in TABLES if name in arrays}
    return Extras(**fields)


def saved_of(arrays: Mapping[str, Array]) -> Saved:
    query, key, value, output, residual = (arrays[x] for x in ("query", "key", "value", "output", "residual"))
    return Saved(query, key, value, extras_of(arrays), output, residual, arrays["remainder"])


def delta_of(saved: Saved, d_output: Array, d_residual: Array | None, options: Options) -> Array:
    """What the softmax's derivative takes from the gradient of each of a row's weights."""
    dtype = saved.residual.dtype
    delta = (saved.output.astype(dtype) * d_output.astype(dtype)).sum(-1) * options.dropout_scale
    return delta if d_residual is None else delta - d_residual


def weights_from(scores: Array, base: Array, remainder: Array | None = None) -> Array:
    """exp(scores - base - remainder), and zeros for a row that has seen no key."""
    empty = base == -jnp.inf
    exponents = scores - jnp.where(empty, 0, base)
    return jnp.exp(exponents if remainder is None else exponents - jnp.where(empty, 0, remainder))
