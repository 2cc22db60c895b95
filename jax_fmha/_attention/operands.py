"""The arrays that attention's primitives take and give, and their axes.

Arrays go by name: those in the handlers' table, cpp/attention/host/operands.h, those added to it below, and
`d_NAME` for a tangent or a gradient. All have the same number of batch dims, and in an operand any of these
may have size 1. With a float64 query, the table's float32 stands for float64. The functions here
take arrays that are unpacked, as layout.py says.

`lse_lo` is what float32 lost of the LSE. Beside scores of -1e9, that is the whole logarithm of the row's sum.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha import _extension
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.options import Options
from jax_fmha._core import runtime
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Labels, Named, Shape

Names = tuple[str, ...]
Shaped = Mapping[str, Any]  # Arrays by name, or only their shapes and dtypes.

HEADS = "heads"
MAX_OFFSET = _extension.MAX_LENGTH
# The columns of the kernels' `bounds`. A back end clamps them to [0, T], to [0, S] and to +-MAX_OFFSET.
BOUNDS = "query_lengths", "key_lengths", "query_offset"
BIASES = "bias", "bias1", "bias2", "bias3"  # A call has the first so many.
SCALES = {"key": "key_scale", "value": "value_scale"}
BIAS_GRADIENTS = tuple(f"d_{name}" for name in BIASES)

_ROWS = _extension.operation(runtime.ATTENTION_BACKWARD).operands
_TANGENT_ROWS = _extension.operation(runtime.ATTENTION_TANGENT).operands
AXES = {row.name: row.axes for row in _ROWS} | {
    **dict.fromkeys(BOUNDS, ""),
    "qkv": "TFH",  # See layout.py.
    "unscaled_output": "TNV",  # Before dropout's scale.
    "max_score": "TN",  # Each row's largest visible score, without its sink.
    "shift": "TN",  # A zero that is added to each of a row's final scores. Only `d_shift` is ever an array.
    "row_scale": "TN",  # `d_row_scale` is a row's share of the scale's gradient.
    "mean_by_scale": "TN",  # The derivative of the LSE by the scale.
}
# The kernels read these in place where examples share them.
BROADCAST = frozenset(row.name for row in (*_ROWS, *_TANGENT_ROWS) if row.broadcasts)
KERNEL_TANGENTS = frozenset(row.name for row in _TANGENT_ROWS if row.name.startswith("d_")) | {"d_qkv"}
# The first axis after the batch dims is the sequence.
QUERY_SIDE = tuple(name for name, axes in AXES.items() if axes.startswith("T"))
KEY_SIDE = tuple(name for name, axes in AXES.items() if axes.startswith(("R", "S")))


def primal(name: str) -> str:
    return name.removeprefix("d_")


def own_labels(name: str) -> Labels:
    """Those of the axes after the batch dims."""
    return tuple(HEADS if axis in "NKFn" else None for axis in AXES[primal(name)])


def may_share_heads(name: str) -> bool:
    return "n" in AXES[primal(name)]


def biases_in(arrays: Named) -> list[Array]:
    return [arrays[name] for name in BIASES if name in arrays]


def batch_rank(arrays: Shaped) -> int:
    return len(arrays["query"].shape) - 3


def labels_of(arrays: Shaped, wanted: Iterable[str]) -> dict[str, Labels]:
    """The examples of a flat batch have none, for they share their rows."""
    rank = batch_rank(arrays)
    batch = (*range(rank - 1), None) if "query_starts" in arrays else range(rank)
    return {name: (*batch, *own_labels(name)) for name in (*arrays, *wanted)}


def batch_of(arrays: Shaped) -> Shape:
    rank = batch_rank(arrays)
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays.values()))


def key_count(arrays: Shaped, page_size: int) -> int:
    return arrays["page_table"].shape[-1] * page_size if page_size else arrays["key"].shape[-3]


def value_dim_of(arrays: Shaped, options: Options) -> int:
    return options.value_dim or arrays["value"].shape[-1]


def window_of(arrays: Named, options: Options) -> tuple[Array | int, Array | int]:
    """Its left and right side: ints, or arrays `[...]` if one is traced."""
    if "window" in arrays:
        return arrays["window"][..., 0], arrays["window"][..., 1]
    return options.window_left, options.window_right


def for_each_example(x: Array, batch: Shape) -> Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :]))


def unshared(arrays: Named) -> Named:
    """With a copy for each example of all but the biases, the mask and the tables."""
    batch = batch_of(arrays)
    return {
        name: x if primal(name) in (*BIASES, "mask", *TABLES) else for_each_example(x, batch)
        for name, x in arrays.items()
    }


def summing_like(options: Options, gradients: Shaped) -> Options:
    """Sums the gradients of biases and of tables over the axes on which these have size 1."""

    def shared_axes(arrays: Sequence[Any], own_dims: int) -> tuple[int, ...]:
        return tuple(i for i in range(-arrays[0].ndim, -own_dims) if all(x.shape[i] == 1 for x in arrays))

    sums = {primal(name): shared_axes([gradients[name]], 2) for name in BIAS_GRADIENTS if name in gradients}
    options = dataclasses.replace(options, bias_sums=tuple((dict(options.bias_sums) | sums).items()))
    tables = [x for name, x in gradients.items() if primal(name) in TABLES]
    return dataclasses.replace(options, table_sums=shared_axes(tables, 1)) if tables else options


def result_types(arrays: Shaped, wanted: Iterable[str], options: Options) -> dict[str, jax.ShapeDtypeStruct]:
    """Each example has its own results, except in a flat batch. A bias's or table's gradient may be a sum."""
    batch, query = batch_of(arrays), arrays["query"]
    if "query_starts" in arrays:
        batch = *batch[:-1], 1
    sums = dict(options.bias_sums) | dict.fromkeys(TABLES, options.table_sums)

    def type_of(name: str) -> jax.ShapeDtypeStruct:
        if AXES[name] == "TNV":
            return jax.ShapeDtypeStruct(
                (*batch, *query.shape[-3:-1], value_dim_of(arrays, options)), query.dtype
            )
        if AXES[name] == "TN":
            return jax.ShapeDtypeStruct((*batch, *query.shape[-3:-1]), sum_dtype(query.dtype))
        shape = [*batch, *arrays[name].shape[len(batch) :]]
        if name in BIASES:
            shape[-3] = query.shape[-2]
        for axis in sums.get(name, ()):
            shape[axis] = 1
        return jax.ShapeDtypeStruct(shape, arrays[name].dtype)

    return {name: type_of(primal(name)) for name in wanted}
