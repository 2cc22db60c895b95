"""`attention` as JAX has cuDNN compute it.

cuDNN itself applies the causal mask, the window and the lengths, and a key that they hide has no weight. But
JAX adds `mask` to the scores as a finite bias. So a row that `mask` empties attends as if there were no
`mask`, except that in bfloat16 the bias is so large that all its scores round to one number.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention import checks
from jax_fmha._attention.api import attention
from jax_fmha._core.eager import one_program
from jax_fmha._override import fused
from jax_fmha._override.settings import CURRENT

MASK_BIAS = {np.dtype(jnp.bfloat16): np.float32(-(2.0**41)), np.dtype(jnp.float16): np.float32(-(2.0**15))}


@one_program("is_causal", "reproducible")
def _with_empty_rows_unmasked(
    output: Array,
    lse: Array,
    query: Array,
    key: Array,
    value: Array,
    options: dict[str, Any],
    is_causal: bool,
    reproducible: bool,
) -> Array:
    empty = lse == -jnp.inf

    def filled() -> Array:
        unmasked = attention(
            jnp.zeros_like(query) if query.dtype == jnp.bfloat16 else query,
            key,
            value,
            mask=empty.mT[..., None],  # So that the other rows' tiles are skipped.
            is_causal=is_causal,
            reproducible=reproducible,
            **options,
        )
        return jnp.where(empty[..., None], unmasked, output)

    return jax.lax.cond(empty.any(), filled, lambda: output)


def attend(query: Array, key: Array, value: Array, **options: Any) -> tuple[Array, Array]:
    """As `fused.attend`, for 16-bit operands and all the options of `jax.nn`."""
    if options["mask"] is None:
        return fused.attend(query, key, value, None, **options)
    is_causal = checks.flag("is_causal", options["is_causal"])
    window = checks.window_sides(options["local_window_size"]) or None
    if query.dtype == jnp.bfloat16 and not (is_causal or window) and options["key_value_seq_lengths"] is None:
        return fused.attend(query, key, value, MASK_BIAS[query.dtype], **options)  # A mean is cheaper.
    output, lse = fused.attend(query, key, value, None, **options)
    kept = {name: options[name] for name in ("scale", "query_seq_lengths", "key_value_seq_lengths")}
    kept |= {"local_window_size": window, "bias": options["bias"] if query.dtype == jnp.float16 else None}
    reproducible = CURRENT.value.reproducible
    return _with_empty_rows_unmasked(output, lse, query, key, value, kept, is_causal, reproducible), lse
