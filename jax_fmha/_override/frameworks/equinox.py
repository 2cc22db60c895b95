"""The function that Equinox's `MultiheadAttention` maps over its heads. Our `vmap` rule makes it one call."""

import sys
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fmha._override.fused import attend
from jax_fmha._override.target import Original, Target, result_of


def _dropout_rate(dropout: Any, inference: bool | None) -> float:
    if dropout is None:
        return 0.0
    if type(dropout) is not sys.modules["equinox"].nn.Dropout:
        raise TypeError(f"its dropout is a {type(dropout).__name__}, which needs the attention weights")
    # A rate of 0 comes first, as in Equinox: `inference` may then be traced.
    if isinstance(dropout.p, int | float) and dropout.p == 0:
        return 0.0
    return 0.0 if (dropout.inference if inference is None else inference) else dropout.p


def _dot_product_attention(
    original: Original,
    query: Array,
    key_: Array,
    value: Array,
    mask: Array | None,
    dropout: Any,
    key: Array | None,
    inference: bool | None,
) -> Array:
    rate, expected = _dropout_rate(dropout, inference), result_of(original)
    query, key_, value = (jnp.asarray(x, expected.dtype)[:, None] for x in (query, key_, value))
    mask = None if mask is None else jnp.asarray(mask, bool)
    lowest = jnp.finfo(query.dtype).min
    output, _ = attend(query, key_, value, lowest, mask=mask, dropout_rate=rate, dropout_rng=key)
    return output.squeeze(1)


TARGETS: tuple[Target, ...] = (
    Target(
        "equinox.nn.MultiheadAttention",
        "equinox.nn._attention",
        "dot_product_attention",
        _dot_product_attention,
    ),
)
