"""`jax.nn.dot_product_attention`, which Keras's and nnx's layers also call if they have no dropout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._attention.padding import fill_past
from jax_fmha._core.explanation import describe, device_for
from jax_fmha._override import cudnn, fused
from jax_fmha._override.target import Original, Target, result_of

_BLACKWELL = 100
HIDDEN_SCORE = np.float32(-0.7 * float(np.finfo(np.float32).max))


def _is_on_blackwell(query: ArrayLike) -> bool:
    gpu = describe(device_for(query))
    return gpu is not None and gpu.compute_capability >= _BLACKWELL


def _with_batch(x: ArrayLike) -> Array:
    return jax.lax.broadcast_to_rank(jnp.asarray(x), 4)


def _dot_product_attention(
    original: Original,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    scale: ArrayLike | None,
    is_causal: bool,
    query_seq_lengths: ArrayLike | None,
    key_value_seq_lengths: ArrayLike | None,
    local_window_size: int | tuple[int, int] | None,
    implementation: str | None,
    return_residual: bool,
) -> Any:
    if implementation == "cudnn" and _is_on_blackwell(query):
        raise ValueError("it asks for cuDNN on Blackwell, where our kernels use only older instructions")
    # cuDNN's path cannot be traced without cuDNN, and it gives the same types.
    expected = result_of(original, implementation="xla" if implementation == "cudnn" else implementation)
    query_lengths, key_lengths = (
        None if x is None else jnp.asarray(x) for x in (query_seq_lengths, key_value_seq_lengths)
    )
    query, key, value = map(_with_batch, (query, key, value))
    as_cudnn = implementation == "cudnn" and query.dtype in cudnn.MASK_BIAS
    attend = cudnn.attend if as_cudnn else functools.partial(fused.attend, hidden_score=HIDDEN_SCORE)
    output, lse = attend(
        query,
        key,
        value,
        bias=None if bias is None else _with_batch(bias),
        mask=None if mask is None else _with_batch(mask),
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=local_window_size,
    )
    output = fill_past(query_lengths, output)
    if not return_residual:
        return output.reshape(expected.shape)
    lse = jax.lax.stop_gradient(lse)
    if as_cudnn and mask is not None:
        lse = jnp.maximum(lse, cudnn.MASK_BIAS[query.dtype])
    elif is_causal or any(x is not None for x in (mask, query_lengths, key_lengths, local_window_size)):
        lse = jnp.maximum(lse, HIDDEN_SCORE)
    return output.reshape(expected[0].shape), lse.reshape(expected[1].shape).astype(expected[1].dtype)


TARGETS: tuple[Target, ...] = (
    Target("jax.nn.dot_product_attention", "jax.nn", "dot_product_attention", _dot_product_attention),
)
