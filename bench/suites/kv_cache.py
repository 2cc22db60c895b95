"""What the suites that read a KV cache share: its pages, our contiguous call, and the formula."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha

DTYPE = "bfloat16"
PAGE_SIZE = 16


def shuffled_table(batch: int, pages: int) -> np.ndarray:
    """Deals all of a pool's pages to the examples."""
    return np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(batch, -1)


def attend_contiguous(query: Array, key: Array, value: Array, lengths: Array, **options: Any) -> Array:
    offset = lengths - query.shape[1]
    return jax_fmha.attention(
        query, key, value, is_causal=True, query_offset=offset, key_value_seq_lengths=lengths, **options
    )


def dense_output(query: Array, key: Array, value: Array, ends: Array) -> Array:
    """In float32, with no code of any contender. Query `t` sees the keys before `ends[t]`."""
    *rows, _, head_dim = query.shape
    grouped = query.reshape(*rows, key.shape[-2], -1, head_dim)
    grouped, key, value = (x.astype(jnp.float32) for x in (grouped, key, value))
    scores = jnp.einsum("...tkgh,...skh->...tkgs", grouped, key, precision="highest") * head_dim**-0.5
    visible = jnp.arange(key.shape[-3]) < ends[:, None, None, None]
    weights = jax.nn.softmax(scores, where=visible)
    output = jnp.einsum("...tkgs,...skh->...tkgh", weights, value, precision="highest")
    return output.reshape(*query.shape[:-1], -1)
