"""The part that a head's keys have in common, which the kernels keep out of dQ.

cpp/attention/auxiliary/find_key_center.h samples only keys that some query sees, since a masked key may hold
anything.
"""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha import _extension
from jax_fmha._attention.cuda import stored
from jax_fmha._attention.cuda.sharding import for_each_sharding, in_place_qkv, splits_of
from jax_fmha._attention.operands import BOUNDS, HEADS, Shaped, biases_in, labels_of
from jax_fmha._attention.options import Options
from jax_fmha._attention.xla.blocks import Grid
from jax_fmha._core import runtime
from jax_fmha._core.auto_axes import common_shards
from jax_fmha._core.custom_call import CustomCall
from jax_fmha._core.sharding import Named

_ROWS = 64  # So many queries are sampled to tell which keys are seen.
_HIDING_BIAS = -1e3
_WEIGHED_ROWS, _LEAST_OVERLAP = 4, 1 / 8


class _SomeRows(Grid):
    """Its rows are [..., row], so that each example has its own."""

    def _coordinates(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        return rows[..., None, None, :, None], lax.expand_dims(columns, range(self.cell_rank - 1))

    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        if x.shape[-2] != 1:
            x = jnp.take_along_axis(x, rows[..., None, :, None], -2, mode="promise_in_bounds")
        return self.grouped(x)

    def sample(self, most: int) -> tuple[Array, Array]:
        """Evenly spaced rows from the first to the last, and all the columns."""
        queries, rank = self.queries.length, self.cell_rank - 4
        lengths = jnp.full((1,) * rank, queries, jnp.int32)
        if "query_lengths" in self.arrays:
            lengths = jnp.minimum(self.arrays["query_lengths"].clip(1), lengths)
        last, count = lengths[..., None] - 1, jax.core.min_dim(queries, most)
        steps = lax.broadcasted_iota(jnp.int32, (*last.shape[:-1], count), rank)
        return jnp.minimum(steps * -(-last // (most - 1)), last), jnp.arange(
            self.keys.length, dtype=jnp.int32
        )


def moves_weights(arrays: Named, biases: Sequence[str], options: Options) -> Array:
    """Whether, going by the biases alone, these take most of some sampled row's weight to other keys."""
    grid = _SomeRows(arrays, options)
    place = grid.sample(_WEIGHED_ROWS)
    others = biases_in({name: x for name, x in arrays.items() if name not in biases})
    before = jnp.where(grid.visible(*place), grid.sum_of_cells(others, *place) if others else 0, -jnp.inf)
    after = before + grid.sum_of_cells([arrays[name] for name in biases], *place)
    return (jnp.minimum(jax.nn.softmax(before), jax.nn.softmax(after)).sum(-1) < _LEAST_OVERLAP).any()


def _seen(arrays: Named, options: Options) -> Array:
    """[..., K, S], with the keys' batch dims."""
    *batch, keys, heads, _ = arrays["key"].shape
    grid = _SomeRows({name: x for name, x in arrays.items() if name != "query_segments"}, options)
    rows, columns = grid.sample(_ROWS)
    visible = grid.visible(rows, columns)
    # Those with no query axis come last, once the rows are reduced, so that nothing is broadcast to both.
    for bias in sorted(biases_in(arrays), key=lambda x: x.shape[-2] == 1):
        if bias.shape[-2] == 1:
            visible = visible.any(-2, keepdims=True)
        visible &= grid.cells(bias, rows, columns) > _HIDING_BIAS
    seen = visible.any((-3, -2))
    if "key_segments" in arrays:  # Every document counts, whether or not it has one of the rows.
        seen &= (arrays["key_segments"] >= 0)[..., None, :]
    seen = seen.any([axis for axis, size in enumerate(batch) if size == 1], keepdims=True)
    return jnp.broadcast_to(seen, (*batch, heads, keys))


def _reach(arrays: Shaped, options: Options) -> int | None:
    """How many keys, from the first, some query may see, if it takes no array to tell."""
    queries = arrays["query"].shape[-3]
    right = 0 if options.causal else options.window_right
    if arrays.keys() & {*BOUNDS, "window", "mask", "bias", "key_segments"} or options.mods.mask:
        return None
    return None if jax.export.is_symbolic_dim(queries) else queries + right


def _find(arrays: Named, head_shards: int, options: Options) -> Named:
    arrays = in_place_qkv(arrays, head_shards)
    key, reach, labels = arrays["key"], _reach(arrays, options), labels_of(arrays, ())["key"]
    (*batch, _, heads, dim), devices = key.shape, options.auto_axes.devices
    types = {"key_center": (dim, key.dtype), "key_flags": (1, jnp.uint8)}
    splits: dict[Hashable, int] = {axis: common_shards(devices, size) for axis, size in enumerate(batch)}
    call = CustomCall(
        runtime.ATTENTION_KEY_CENTER,
        {
            "key": stored.operands(arrays, options.layout)["key"],
            "seen": (None if reach else _seen(arrays, options), (*labels[:-3], HEADS, None)),
        },
        [(jax.ShapeDtypeStruct((*batch, 1, heads, size), dtype), labels) for size, dtype in types.values()],
        {"reach": reach or _extension.MAX_LENGTH} | stored.attributes(arrays, options.layout),
    )
    return dict(zip(types, call.run(splits | {HEADS: math.gcd(head_shards, heads)}, 0), strict=True))


@for_each_sharding
def _find_in_qkv(arrays: Named, options: Options) -> Named:
    """A needless split of the heads would slice the keys out."""
    return _find(arrays, splits_of(arrays, options)[HEADS], options)


def find(arrays: Named, options: Options) -> Named:
    """`key_center` is like one key of each head, and `key_flags` is a 0 or a 1 for each."""
    if "qkv" in arrays:
        return _find_in_qkv(arrays, options)
    return _find(arrays, options.auto_axes.devices, options)
