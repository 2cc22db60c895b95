"""The axes of the arrays that attention's primitives take and give.

Arrays go by name: the fields of `Saved` and `Extras`, `page_table`, `TABLES`, and `d_NAME` for a tangent or a
gradient. All have the same number of batch dims, and in an operand any of these may have size 1.

More serve only the derivatives. `unscaled_output` is the output before dropout's scale, and key_center.py
gives `key_center` and `key_flags`. `shift` is a zero that is added to each of a row's final scores, so that
only `d_shift` is ever an array. `d_row_scale` is a row's share of the scale's gradient, and `mean_by_scale`
is the derivative of its residual by the scale.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.options import Options
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Labels, Named, Shape

Names = tuple[str, ...]

HEADS = "heads"
_ROW_NUMBERS = "residual", "remainder", "shift", "row_scale", "mean_by_scale"
# The first axis after the batch dims is the sequence.
QUERY_SIDE = "query", "output", *_ROW_NUMBERS, "query_segments"
KEY_SIDE = "key", "value", "key_segments"

_OWN_LABELS: dict[str, Labels] = {
    **dict.fromkeys(
        ("query", "key", "value", "output", "unscaled_output", "key_center", "key_flags"), (None, HEADS, None)
    ),
    **dict.fromkeys(_ROW_NUMBERS, (None, HEADS)),
    **dict.fromkeys(("bias", "mask"), (HEADS, None, None)),
    **dict.fromkeys(("query_lengths", "key_lengths", "query_offset", "scale"), ()),
    **dict.fromkeys(("query_segments", "key_segments", "page_table", *TABLES), (None,)),
    **dict.fromkeys(("slopes", "sinks"), (HEADS,)),
    **dict.fromkeys(("seeds", "origins"), (HEADS, None)),
}


def primal(name: str) -> str:
    return name.removeprefix("d_")


def own_labels(name: str) -> Labels:
    """Those of the axes after the batch dims."""
    return _OWN_LABELS[primal(name)]


def batch_rank(arrays: Mapping[str, Any]) -> int:
    return len(arrays["query"].shape) - 3


def labels_of(arrays: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Labels]:
    return {name: (*range(batch_rank(arrays)), *own_labels(name)) for name in (*arrays, *wanted)}


def batch_of(arrays: Mapping[str, Any]) -> Shape:
    rank = batch_rank(arrays)
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays.values()))


def key_count(arrays: Mapping[str, Any], page_size: int) -> int:
    """Of each example."""
    return arrays["page_table"].shape[-1] * page_size if page_size else arrays["key"].shape[-3]


def for_each_example(x: Array, batch: Shape) -> Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :]))


def unshared(arrays: Named) -> Named:
    """With a copy for each example of all but the bias, the mask and the tables."""
    batch = batch_of(arrays)
    return {
        name: x if primal(name) in ("bias", "mask", *TABLES) else for_each_example(x, batch)
        for name, x in arrays.items()
    }


def shared_axes(arrays: Sequence[Any], own_dims: int) -> tuple[int, ...]:
    """Those, from the end, on which all have size 1."""
    return tuple(i for i in range(-arrays[0].ndim, -own_dims) if all(x.shape[i] == 1 for x in arrays))


def result_types(
    arrays: Mapping[str, Any], wanted: Iterable[str], options: Options
) -> dict[str, jax.ShapeDtypeStruct]:
    """Each example has its own results, except that the gradient of the bias or of a table may be a sum."""
    batch, query = batch_of(arrays), arrays["query"]

    def type_of(name: str) -> jax.ShapeDtypeStruct:
        if name in ("output", "unscaled_output"):
            return jax.ShapeDtypeStruct((*batch, *query.shape[-3:-1], arrays["value"].shape[-1]), query.dtype)
        if name in _ROW_NUMBERS:
            return jax.ShapeDtypeStruct((*batch, *query.shape[-3:-1]), sum_dtype(query.dtype))
        shape = [*batch, *arrays[name].shape[len(batch) :]]
        if name == "bias":
            shape[-3] = query.shape[-2]
        for axis in options.bias_sums if name == "bias" else options.table_sums if name in TABLES else ():
            shape[axis] = 1
        return jax.ShapeDtypeStruct(shape, arrays[name].dtype)

    return {name: type_of(primal(name)) for name in wanted}
