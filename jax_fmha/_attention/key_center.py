"""The part that a head's keys have in common, which the kernels keep out of the queries' gradient.

cpp/attention/find_key_center.h estimates it from a sample. This chooses that among the keys which some query
sees, because a hidden key may hold anything.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha import _extension, _runtime, _split_call
from jax_fmha._attention.blocks import Grid
from jax_fmha._attention.cuda_problem import Shaped, has_bounds, window
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import resized
from jax_fmha._attention.saved import extras_of
from jax_fmha._attention.shapes import HEADS, labels_of
from jax_fmha._auto_axes import common_shards
from jax_fmha._sharding import Named

_ROWS = 64  # The queries that say which keys are seen.
_HIDING_BIAS = -1e3


class _SomeRows(Grid):
    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        return self.grouped(x if x.shape[-2] == 1 else jnp.take(x, rows, -2, mode="clip"))


def _seen(arrays: Named, options: Options) -> Array:
    """[..., K|1, S], where the keys have those batch dims or any of size 1."""
    extras, queries, key = extras_of(arrays), arrays["query"].shape[-3], arrays["key"]
    if options.ring_axis is not None and extras.key_lengths is not None:
        before = lax.axis_index(options.ring_axis) * key.shape[-3]
        extras = extras._replace(key_lengths=extras.key_lengths.clip(0) - before)
    grid = _SomeRows(arrays["query"], key, extras._replace(query_segments=None), options)
    step = (queries + _ROWS - 3) // (_ROWS - 1)
    rows = jnp.minimum(jnp.arange(jax.core.min_dim(queries, _ROWS), dtype=jnp.int32) * step, queries - 1)
    columns = jnp.arange(key.shape[-3], dtype=jnp.int32)
    visible = grid.visible(rows, columns)
    if extras.bias is not None:
        visible &= grid.cells(extras.bias, rows, columns) > _HIDING_BIAS
    seen = visible.any((-3, -2))
    if extras.key_segments is not None:  # Every document counts, whether or not it has one of the rows.
        seen &= (extras.key_segments >= 0)[..., None, :]
    return seen.any([axis for axis, size in enumerate(key.shape[:-3]) if size == 1], keepdims=True)


def _samples(seen: Array) -> Array:
    """The first and the last seen key of each group, or -1."""
    *heads, keys = seen.shape
    groups = jax.core.min_dim(-(-keys // _extension.FEWEST_KEYS_IN_GROUP), _extension.MOST_KEY_GROUPS)
    size = jax.core.max_dim(-(-keys // _extension.MOST_KEY_GROUPS), _extension.FEWEST_KEYS_IN_GROUP)
    indices = jnp.where(seen, lax.broadcasted_iota(jnp.int32, seen.shape, len(heads)) + 1, 0)
    grouped = resized(indices, -1, groups * size).reshape(*heads, groups, size) - 1
    # Unsigned, -1 is the largest.
    return jnp.concatenate([grouped.astype(jnp.uint32).min(-1).astype(jnp.int32), grouped.max(-1)], -1)


def _reach(arrays: Shaped, options: Options) -> int | None:
    """How many keys, from the first, some query may see, if it takes no array to tell."""
    queries = arrays["query"].shape[-3]
    right = 0 if options.causal else window(options)["window_right"]
    if has_bounds(arrays) or arrays.keys() & {"mask", "bias", "key_segments"} or options.mods.mask:
        return None
    return None if jax.export.is_symbolic_dim(queries) else queries + right


def key_center(arrays: Named, options: Options) -> Array:
    """[..., 1, K, H], like the keys."""
    key, reach, labels = arrays["key"], _reach(arrays, options), labels_of(arrays, ())["key"]
    *batch, _, heads, dim = key.shape
    samples = None
    if reach is None:
        samples = _samples(_seen(arrays, options))
        samples = jnp.broadcast_to(samples, (*batch, heads, samples.shape[-1]))
    devices = options.auto_axes.devices
    (center,) = _split_call.call(
        _runtime.ATTENTION_KEY_CENTER,
        [(key, labels), (samples, (*labels[:-3], HEADS, None))],
        [(jax.ShapeDtypeStruct((*batch, 1, heads, dim), key.dtype), labels)],
        0,
        {axis: common_shards(devices, size) for axis, size in enumerate(batch)}
        | {HEADS: math.gcd(devices, heads)},
        {"reach": reach or _extension.MAX_LENGTH},
    )
    return center


def kernel(arrays: Shaped, options: Options, gpu: _extension.Device) -> _extension.KernelPlan:
    *batch, keys, heads, dim = arrays["key"].shape
    seen, dtype = min(keys, _reach(arrays, options) or keys), _extension.DType[arrays["key"].dtype.name]
    return _extension.key_center_kernel(dtype, math.prod(batch) * heads, dim, seen, gpu)
