"""The part that a head's keys have in common, which the kernels keep out of the queries' gradient.

cpp/attention/auxiliary/find_key_center.h finds it among the keys that some query sees: a hidden key may hold
anything.
"""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha import _extension
from jax_fmha._attention.autodiff.saved import extras_of
from jax_fmha._attention.cuda.problem import Shaped, has_bounds, window
from jax_fmha._attention.operands import HEADS, labels_of
from jax_fmha._attention.options import Options
from jax_fmha._attention.xla.blocks import Grid
from jax_fmha._core import custom_call, runtime
from jax_fmha._core.auto_axes import common_shards
from jax_fmha._core.sharding import Named

_ROWS = 64  # The queries that say which keys are seen.
_HIDING_BIAS = -1e3


class _SomeRows(Grid):
    """Its rows are [..., row], so that each example has its own."""

    def _coordinates(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        return rows[..., None, None, :, None], lax.expand_dims(columns, range(self.cell_rank - 1))

    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        if x.shape[-2] != 1:
            x = jnp.take_along_axis(x, rows[..., None, :, None], -2, mode="promise_in_bounds")
        return self.grouped(x)


def _seen(arrays: Named, options: Options) -> Array:
    """[..., K, S], with the keys' batch dims."""
    extras, queries, key = extras_of(arrays), arrays["query"].shape[-3], arrays["key"]
    *batch, keys, heads, _ = key.shape
    grid = _SomeRows(arrays["query"], key, extras._replace(query_segments=None), options)
    lengths = jnp.full((1,) * len(batch), queries, jnp.int32)
    if extras.query_lengths is not None:
        lengths = jnp.minimum(extras.query_lengths.clip(1), lengths)
    last, count = lengths[..., None] - 1, jax.core.min_dim(queries, _ROWS)
    steps = lax.broadcasted_iota(jnp.int32, (*last.shape[:-1], count), len(batch))
    rows, columns = jnp.minimum(steps * -(-last // (_ROWS - 1)), last), jnp.arange(keys, dtype=jnp.int32)
    visible = grid.visible(rows, columns)
    if extras.bias is not None:
        visible &= grid.cells(extras.bias, rows, columns) > _HIDING_BIAS
    seen = visible.any((-3, -2))
    if extras.key_segments is not None:  # Every document counts, whether or not it has one of the rows.
        seen &= (extras.key_segments >= 0)[..., None, :]
    seen = seen.any([axis for axis, size in enumerate(batch) if size == 1], keepdims=True)
    return jnp.broadcast_to(seen, (*batch, heads, keys))


def _reach(arrays: Shaped, options: Options) -> int | None:
    """How many keys, from the first, some query may see, if it takes no array to tell."""
    queries = arrays["query"].shape[-3]
    right = 0 if options.causal else window(options)["window_right"]
    if has_bounds(arrays) or arrays.keys() & {"mask", "bias", "key_segments"} or options.mods.mask:
        return None
    return None if jax.export.is_symbolic_dim(queries) else queries + right


def find(arrays: Named, options: Options) -> Named:
    """`key_center` is like one key of each head, and `key_flags` is a 0 or a 1 for each."""
    key, reach, labels = arrays["key"], _reach(arrays, options), labels_of(arrays, ())["key"]
    (*batch, _, heads, dim), devices = key.shape, options.auto_axes.devices
    types = {"key_center": (dim, key.dtype), "key_flags": (1, jnp.uint8)}
    splits: dict[Hashable, int] = {axis: common_shards(devices, size) for axis, size in enumerate(batch)}
    found = custom_call.call(
        runtime.ATTENTION_KEY_CENTER,
        [(key, labels), (None if reach else _seen(arrays, options), (*labels[:-3], HEADS, None))],
        [(jax.ShapeDtypeStruct((*batch, 1, heads, size), dtype), labels) for size, dtype in types.values()],
        0,
        splits | {HEADS: math.gcd(devices, heads)},
        {"reach": reach or _extension.MAX_LENGTH},
    )
    return dict(zip(types, found, strict=True))


def kernel(arrays: Shaped, options: Options, gpu: _extension.Device) -> _extension.KernelPlan:
    *batch, keys, heads, dim = arrays["key"].shape
    seen, dtype = min(keys, _reach(arrays, options) or keys), _extension.DType[arrays["key"].dtype.name]
    return _extension.key_center_kernel(dtype, math.prod(batch) * heads, dim, seen, gpu)
