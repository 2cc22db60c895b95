"""Estimates the part that a head's keys have in common, which the kernels keep out of the queries' gradient.

Any value gives the same gradient but for rounding. A near one removes that, and a far one would multiply it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.blocks import Grid
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import resized
from jax_fmha._attention.saved import extras_of
from jax_fmha._sharding import Named

_ROWS = 64  # The queries that say which keys are seen.
_GROUP = 16  # Two of so many keys are read. More would cost time, and gain nothing beside a row's own spread.
_HIDING_BIAS = -1e3


class _SomeRows(Grid):
    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        return self.grouped(x if x.shape[-2] == 1 else jnp.take(x, rows, -2, mode="clip"))


def _seen(arrays: Named, options: Options) -> Array:
    """[..., S, K|1]. A hidden key may hold anything."""
    extras, queries, keys = extras_of(arrays), arrays["query"].shape[-3], arrays["key"].shape[-3]
    if options.ring_axis is not None and extras.key_lengths is not None:
        extras = extras._replace(
            key_lengths=extras.key_lengths.clip(0) - lax.axis_index(options.ring_axis) * keys
        )
    grid = _SomeRows(arrays["query"], arrays["key"], extras._replace(query_segments=None), options)
    step = (queries + _ROWS - 3) // (_ROWS - 1)
    rows = jnp.minimum(jnp.arange(jax.core.min_dim(queries, _ROWS), dtype=jnp.int32) * step, queries - 1)
    columns = jnp.arange(keys, dtype=jnp.int32)
    visible = grid.visible(rows, columns)
    if extras.bias is not None:
        visible &= grid.cells(extras.bias, rows, columns) > _HIDING_BIAS
    seen = visible.any((-3, -2)).mT
    # Every document counts, whether or not it has one of the rows.
    return seen if extras.key_segments is None else seen & (extras.key_segments >= 0)[..., None]


def _sample(key: Array, seen: Array) -> tuple[Array, Array]:
    """The first and the last seen key of each group, and whether it has any."""
    *batch, keys, heads = seen.shape
    groups = -(-keys // _GROUP)
    grouped = resized(seen, -2, groups * _GROUP).reshape(*batch, groups, _GROUP, heads)
    indices = lax.broadcasted_iota(jnp.int32, grouped.shape, len(batch)) * _GROUP
    indices += lax.broadcasted_iota(jnp.int32, grouped.shape, len(batch) + 1)
    ends = jnp.where(grouped, indices, keys).min(-2), jnp.where(grouped, indices, -1).max(-2)
    chosen = jnp.concatenate(ends, -2)[..., None]
    return jnp.take_along_axis(key, chosen.clip(0, keys - 1), -3, mode="promise_in_bounds"), (chosen >= 0) & (
        chosen < keys
    )


def key_center(arrays: Named, options: Options) -> Array:
    """[..., 1, K, H], in the keys' dtype. It is zero unless the sample shows a common part."""
    sample, used = _sample(arrays["key"], _seen(arrays, options))
    sample = sample.astype(jnp.float32)
    squares = (sample * sample).sum(-1, keepdims=True)
    used &= jnp.isfinite(squares)
    count = jnp.maximum(used.sum(-3, jnp.float32, keepdims=True), 1)
    mean, mean_square = (jnp.where(used, x, 0).sum(-3, keepdims=True) / count for x in (sample, squares))
    common = (mean * mean).sum(-1, keepdims=True)
    # To be worth one more rounding of the keys, it must be twice what chance gives, and 1/4 of the spread.
    stands_out = common * jnp.clip(count - 1, 1, 64) > 4 * (mean_square - common)
    # A row may see only the smallest key, so the center is never more than four times that.
    smallest = jnp.where(used, squares, jnp.inf).min(-3, keepdims=True)
    factor = jnp.minimum(4 * jnp.sqrt(smallest / common), 1)
    return jnp.where(stands_out, mean * factor, 0).astype(arrays["key"].dtype)
