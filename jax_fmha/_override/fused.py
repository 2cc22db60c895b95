"""`attention` as the frameworks' formulas have it.

They do not drop a hidden key, but give it a very low score. That shows only in a row with no higher score,
which then averages the values of hidden keys, where `attention` gives zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention import checks
from jax_fmha._attention.api import attention
from jax_fmha._core.eager import one_program
from jax_fmha._override.settings import CURRENT


def _mean(value: Array, output: Array) -> Array:
    """For each query head: [..., 1, N, Hv]."""
    *batch, _, key_heads, dim = value.shape
    mean = value.mean(-3, jnp.float32, keepdims=True).astype(value.dtype)[..., None, :]
    heads = output.shape[-2]
    return jnp.broadcast_to(mean, (*batch, 1, key_heads, heads // key_heads, dim)).reshape(
        *batch, 1, heads, dim
    )


def _visible(queries: int, keys: int, hiding: dict[str, Any], is_causal: bool) -> Array:
    """It broadcasts to [..., N, T, S]. Only `jax.nn` has lengths, and it has one batch dim."""
    rows, columns = jnp.arange(queries, dtype=jnp.int32)[:, None], jnp.arange(keys, dtype=jnp.int32)[None]
    parts = [hiding["mask"]] if "mask" in hiding else []
    if is_causal:
        parts.append(columns <= rows)
    if "local_window_size" in hiding:
        left, right = hiding["local_window_size"]
        parts.append((rows - columns <= left) & (columns - rows <= right))
    if "key_value_seq_lengths" in hiding:
        parts.append(columns[None, None] < hiding["key_value_seq_lengths"][:, None, None, None])
    rank = max(part.ndim for part in parts)
    visible, *others = (jax.lax.broadcast_to_rank(part, rank) for part in parts)
    for other in others:
        visible &= other
    return visible


@one_program("is_causal", "hidden_score", "reproducible")
def _with_biased_rows_filled(
    output: Array,
    lse: Array,
    value: Array,
    hiding: dict[str, Any],
    is_causal: bool,
    hidden_score: np.floating,
    reproducible: bool,
) -> Array:
    """With a bias, a row may see keys and still prefer the hidden ones, as left padding does."""
    # Scores tie if they round to the same number. The LSE may itself be off by a few bits.
    margin = -float(hidden_score) * max(float(jnp.finfo(hidden_score.dtype).eps) / 4, 2**-20)
    excess = lse - float(hidden_score)
    low = excess <= margin

    @jax.checkpoint  # Or the backward pass would keep a mask of T x S.
    def filled(output: Array, value: Array) -> Array:
        # Equal scores give the mean.
        mean, log_count = attention(
            jnp.zeros_like(output),
            jnp.zeros_like(value),
            value,
            mask=~_visible(output.shape[-3], value.shape[-3], hiding, is_causal),
            return_residual=True,
            reproducible=reproducible,
        )
        mean = jnp.where((excess >= -margin)[..., None], _mean(value, output), mean)
        return jnp.where((low & (log_count > -jnp.inf))[..., None], mean, output)

    return jax.lax.cond(low.any(), filled, lambda output, _: output, output, value)


def attend(
    query: Array, key: Array, value: Array, hidden_score: np.floating | None, **options: Any
) -> tuple[Array, Array]:
    """The output, and `attention`'s own LSE. A row past its length is left to the caller.

    `hidden_score` is what the formula gives a hidden key, in its dtype, or None if such a key has no weight.
    """
    if query.dtype == jnp.float64:
        raise TypeError("no kernel takes float64")
    if 0 in (*query.shape, *value.shape):
        raise ValueError("an operand is empty")
    if jax.debug_infs.value:
        raise ValueError("jax.debug_infs is on, and would stop at the LSE of a row that sees no key")
    reproducible = CURRENT.value.reproducible
    output, lse = attention(query, key, value, return_residual=True, reproducible=reproducible, **options)
    if hidden_score is None:
        return output, lse

    window = checks.window_sides(options.get("local_window_size"))
    hiding = {
        name: options[name] for name in ("mask", "key_value_seq_lengths") if options.get(name) is not None
    }
    is_causal = checks.flag("is_causal", options.get("is_causal", False))
    if options.get("bias") is not None and (hiding or window or is_causal):
        hiding |= {"local_window_size": window} if window else {}
        filled = _with_biased_rows_filled(output, lse, value, hiding, is_causal, hidden_score, reproducible)
        return filled, lse
    # Under the causal mask a row sees the first key, and in a fixed window its own, if there is one.
    has_own_key = query.shape[-3] == key.shape[-3] and all(isinstance(side, int) for side in window)
    if hiding or (window and not has_own_key):
        output = jnp.where((lse == -jnp.inf)[..., None], _mean(value, output), output)
    return output, lse
