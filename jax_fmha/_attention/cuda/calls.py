"""Calls to the CUDA kernels; cpp/attention/host/call.cc receives them."""

import math
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._attention.cuda import memory, problem
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import (
    HEADS,
    Names,
    batch_of,
    batch_rank,
    for_each_example,
    key_count,
    labels_of,
    own_labels,
    result_types,
)
from jax_fmha._attention.options import Options
from jax_fmha._core import custom_call, runtime
from jax_fmha._core.auto_axes import Result, by_shards, common_shards
from jax_fmha._core.custom_call import Labelled, Splits
from jax_fmha._core.sharding import Named

_OPERANDS = (
    "query",
    "key",
    "value",
    "bounds",
    "query_segments",
    "key_segments",
    "mask",
    "bias",
    "slopes",
    "sinks",
    "seeds",
    "page_table",
    "origins",
)
_BACKWARD_OPERANDS = *_OPERANDS, "output", "residual", "remainder", "d_output", "d_residual"
# These follow the tables. A call that has one says so, by this attribute.
_ANNOUNCED = {"scale": "has_scales", "key_center": "has_key_centers", "key_flags": "has_key_flags"}


def _tables(arrays: Named) -> list[str]:
    return [name for name in TABLES if name in arrays]


def _attributes(arrays: Named, options: Options, gradients: Collection[str] = ()) -> dict[str, Any]:
    functions = "score_mod", "score_slope", "table_gradients", "mask_mod"
    return {
        **dict(zip(functions, problem.mod_code(options, gradients), strict=True)),
        "tables": len(_tables(arrays)),
        **{attribute: True for name, attribute in _ANNOUNCED.items() if name in arrays},
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "kept_scale": np.float32(options.dropout_scale),
        "dropout_threshold": options.dropout_threshold,
        "page_size": options.page_size,
        **problem.window(options),
        **problem.choices(options),
    }


def _operands(arrays: Named, names: Names, options: Options) -> list[Labelled]:
    """The kernels read the large arrays where examples share them. The others are repeated."""
    batch, (queries, heads) = batch_of(arrays), arrays["query"].shape[-3:-1]
    keys = key_count(arrays, options.page_size)
    labels = labels_of(arrays, ())
    found = {
        name: (x if name in (*problem.LARGE, *TABLES) else for_each_example(x, batch), labels[name])
        for name, x in arrays.items()
    }
    if "seeds" in arrays:
        found["seeds"] = jnp.broadcast_to(arrays["seeds"], (*batch, heads, 2)), labels["seeds"]
    if problem.has_bounds(arrays):
        defaults = {"query_lengths": queries, "key_lengths": keys, "query_offset": 0}
        bounds = [
            jnp.broadcast_to(jnp.asarray(arrays.get(name, x), jnp.int32), batch)
            for name, x in defaults.items()
        ]
        found["bounds"] = jnp.stack(bounds, -1), (*range(len(batch)), None)
    last = *_tables(arrays), *(name for name in _ANNOUNCED if name in arrays)
    return [found.get(name, (None, ())) for name in (*names, *last)]


def _costly_labels(arrays: Named, options: Options) -> list[Hashable]:
    """Those that a large array lacks, or has too few of, so that a needless split would copy it."""
    if options.page_size:  # A pool may fill most of a device, and is split only where no copy can come of it.
        return []
    large = [x for name, x in arrays.items() if name in (*problem.LARGE, *TABLES)]
    batch = (axis for axis, size in enumerate(batch_of(arrays)) if any(x.shape[axis] != size for x in large))
    return [*batch, HEADS]


def _splits(arrays: Named, options: Options) -> Splits:
    """As finely as XLA might shard; the costly labels, as it does."""
    axes, costly = options.auto_axes, _costly_labels(arrays, options)
    large = {name: x for name, x in arrays.items() if name in problem.LARGE}
    heads = [x.shape[batch_rank(arrays) + own_labels(name).index(HEADS)] for name, x in large.items()]
    if options.page_size:
        return {HEADS: math.gcd(axes.devices, *heads)}
    free = 1 if _tables(arrays) else math.gcd(axes.devices, *heads)
    splits: dict[Hashable, int] = {
        axis: common_shards(axes.shards(axis) if axis in costly else axes.devices, size)
        for axis, size in enumerate(batch_of(arrays))
    }
    return splits | {HEADS: math.lcm(free, math.gcd(axes.shards(HEADS), arrays["query"].shape[-2]))}


def _as_sharded(call: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that takes the arrays first and the options last, and calls `_splits`."""

    def each_way(arrays: Named, *rest: Any) -> Result:
        *others, options = rest
        labels = labels_of(arrays, ())
        return by_shards(
            options.auto_axes,
            _costly_labels(arrays, options),
            [(x, labels[name]) for name, x in arrays.items()],
            lambda axes: _splits(arrays, options.told(axes)),
            lambda axes: call(arrays, *others, options.told(axes)),
        )

    return each_way


def _with_key_heads(arrays: Named, shards: int) -> Named:
    """Repeats key heads, where there are too few for each shard to have its own."""
    repeats = shards // math.gcd(shards, arrays["key"].shape[-2])
    names = arrays.keys() & {"key", "value", "key_center", "key_flags"}
    return arrays | {name: jnp.repeat(arrays[name], repeats, -2) for name in sorted(names) if repeats > 1}


@_as_sharded
def forward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits = _splits(arrays, options)
    arrays = _with_key_heads(arrays, splits[HEADS])
    names = "output", "residual", "remainder", *({"unscaled_output"} & set(wanted))
    types, labels = result_types(arrays, wanted, options), labels_of(arrays, names)
    results = custom_call.call(
        runtime.ATTENTION_FORWARD,
        _operands(arrays, _OPERANDS, options),
        [(types.get(name), labels[name]) for name in names],
        memory.forward_scratch_bytes(arrays, splits, options),
        splits,
        _attributes(arrays, options),
        # A cache is never copied. Values that are some of the keys' columns are contiguous only in one row.
        in_place=(1, 2) if math.prod(arrays["key"].shape[:-1]) != 1 else (),
    )
    return dict(zip(names, results, strict=True))


@_as_sharded
def shift_pass(arrays: Named, wanted: Names, options: Options) -> Named:
    """`wanted` is the first of the sums in cpp/attention/softmax/row_sums.h, or all three."""
    splits = _splits(arrays, options)
    arrays = _with_key_heads(arrays, splits[HEADS])
    rows, labels = result_types(arrays, ["shift"], options)["shift"], labels_of(arrays, ["shift"])["shift"]
    (sums,) = custom_call.call(
        runtime.ATTENTION_SHIFT_GRADIENT,
        _operands(arrays, _BACKWARD_OPERANDS, options),
        [(jax.ShapeDtypeStruct((*rows.shape, len(wanted)), rows.dtype), (*labels, None))],
        memory.backward_scratch_bytes(arrays, splits, options),
        splits,
        _attributes(arrays, options, wanted[1:]),
    )
    return {name: sums[..., i] for i, name in enumerate(wanted)}


@_as_sharded
def backward(arrays: Named, wanted: Names, options: Options) -> Named:
    splits, key_heads = _splits(arrays, options), arrays["key"].shape[-2]
    arrays = _with_key_heads(arrays, splits[HEADS])
    main, summed = ("d_query", "d_key", "d_value"), [f"d_{name}" for name in ("bias", *_tables(arrays))]
    types, labels = result_types(arrays, (*main, *wanted), options), labels_of(arrays, (*main, *summed))
    parts = memory.gradient_parts(arrays, options)

    def in_parts(name: str) -> Labelled:
        (*rows, columns), dtype = types[name].shape, types[name].dtype if parts == 1 else jnp.float32
        return jax.ShapeDtypeStruct((*rows, parts, columns), dtype), (*labels[name], None)

    def added(x: Array) -> Array:
        """Over the parts, and over the repeats of a head."""
        terms = x.reshape(*x.shape[:-3], key_heads, x.shape[-3] // key_heads * parts, x.shape[-1])
        return (
            terms.squeeze(-2)
            if terms.shape[-2] == 1
            else terms.sum(-2, jnp.float32).astype(types["d_key"].dtype)
        )

    def in_float32(name: str) -> Labelled:
        if name not in wanted:
            return None, ()
        if name == "d_bias":
            return jax.ShapeDtypeStruct(types[name].shape, jnp.float32), labels[name]
        *batch, size = types[name].shape
        shape = *batch, memory.table_copies(size), size
        return jax.ShapeDtypeStruct(shape, jnp.float32), (*labels[name], None)

    d_query, d_key, d_value, *sums = custom_call.call(
        runtime.ATTENTION_BACKWARD,
        _operands(arrays, _BACKWARD_OPERANDS, options),
        [
            (types["d_query"], labels["d_query"]),
            in_parts("d_key"),
            in_parts("d_value"),
            *map(in_float32, summed),
        ],
        memory.backward_scratch_bytes(arrays, splits, options),
        splits,
        _attributes(arrays, options, wanted),
    )
    found = {"d_query": d_query, "d_key": added(d_key), "d_value": added(d_value)}
    for name, x in zip(summed, sums, strict=True):
        if name in wanted:
            found[name] = x if name == "d_bias" else x.sum(-2)
    return {name: found[name] for name in wanted}
