"""The functions of the docs' recipes, so that what is timed is what they show. A test compares the two."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def t5_buckets(count: int, max_distance: int, bidirectional: bool) -> np.ndarray:
    """The buckets of j - p from -reach to reach. Beyond that they no longer change."""
    count = count // 2 if bidirectional else count
    exact, wide = count // 2, count - count // 2
    # Bucket exact + k starts where (d / exact)^wide reaches (max_distance / exact)^k.
    starts = [max_distance**k * exact ** (wide - k) for k in range(1, wide)]
    behind = np.array([min(d, exact) + sum(d**wide >= x for x in starts) for d in range(max_distance + 1)])
    behind = behind[: behind.argmax() + 1]
    ahead = count + behind[1:] if bidirectional else np.zeros_like(behind[1:])
    return np.concatenate([behind[::-1], ahead])


def t5_bias(table: Array | np.ndarray, max_distance: int = 128, bidirectional: bool = True) -> Callable:
    """`table` is [buckets, N]."""
    buckets = t5_buckets(len(table), max_distance, bidirectional)
    by_distance, reach = jnp.asarray(table, jnp.float32)[buckets].T, len(buckets) // 2
    return lambda score, b, h, p, j: score + by_distance[h, jnp.clip(j - p + reach, 0, 2 * reach)]


def prefix_lm(prefix_lengths: Any) -> Callable:
    """`prefix_lengths` is ints [B]."""
    prefix_lengths = jnp.asarray(prefix_lengths)
    return lambda b, h, p, j: (j <= p) | (j < prefix_lengths[b])


def neighbourhood(height: int, width: Any, size: int) -> Callable:
    """`size` is odd, and at most the height and the width."""
    radius, width = size // 2, np.int32(width)

    def near(own: Array, other: Array, extent: int) -> Array:
        return abs(jnp.clip(own, radius, extent - 1 - radius) - other) <= radius

    def mask_mod(b: Array, h: Array, p: Array, j: Array) -> Array:
        near_rows = near(lax.div(p, width), lax.div(j, width), height)
        return near_rows & near(lax.rem(p, width), lax.rem(j, width), width)

    return mask_mod


def block_sparse(layout: Any, block_size: Any) -> Callable:
    """`layout` is bools [query blocks, key blocks]."""
    layout, block_size = jnp.asarray(layout), np.int32(block_size)
    return lambda b, h, p, j: layout[lax.div(p, block_size), lax.div(j, block_size)]


def chunked(size: Any) -> Callable:
    size = np.int32(size)
    return lambda b, h, p, j: lax.div(p, size) == lax.div(j, size)
