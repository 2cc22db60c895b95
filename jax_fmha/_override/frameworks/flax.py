"""`dot_product_attention` of linen and of nnx, which is their layers' default `attention_fn`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_fmha._core.backends import current_precision, forbids_tf32
from jax_fmha._override.frameworks.jax_nn import HIDDEN_SCORE
from jax_fmha._override.fused import attend
from jax_fmha._override.target import Original, Target, result_of


def _dot_product_attention(
    original: Original,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    broadcast_dropout: bool,
    dropout_rng: Array | None,
    dropout_rate: float,
    deterministic: bool,
    dtype: DTypeLike | None,
    precision: jax.lax.PrecisionLike,
    module: object,
    force_fp32_for_softmax: bool = False,  # Only linen's. It shows in the result's dtype.
    promote_dtype: Callable[..., Any] | None = None,  # Only nnx's, like the next.
    is_causal: bool = False,
) -> Any:
    if module is not None:
        raise ValueError(
            "sow_weights=True asks for the attention weights, which fused attention never stores"
        )
    # On the way to `jax.nn`, nnx drops its precision. We would then use TF32 where the layer forbids it.
    calls_jax_nn = promote_dtype is not None and dropout_rate == 0
    if calls_jax_nn and (precision is None or not forbids_tf32(current_precision(precision))):
        return NotImplemented
    expected = result_of(original)
    if promote_dtype is None:
        dtype = dtype or jnp.result_type(query, key, value, float)
        query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    else:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    output, _ = attend(
        query,
        key,
        value,
        HIDDEN_SCORE if calls_jax_nn else jnp.finfo(query.dtype).min,
        bias=None if bias is None else jnp.asarray(bias),
        mask=None if mask is None else jnp.asarray(mask, bool),
        is_causal=is_causal,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )
    return output.reshape(expected.shape).astype(expected.dtype)


TARGETS: tuple[Target, ...] = tuple(
    Target(f"flax.{api}.dot_product_attention", module, "dot_product_attention", _dot_product_attention)
    for api, module in (("linen", "flax.linen.attention"), ("nnx", "flax.nnx.nn.attention"))
)
