"""How attention's custom calls are cut, so that XLA can shard them over Auto axes."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp

from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import BROADCAST, HEADS, batch_of, batch_rank, labels_of, own_labels, primal
from jax_fmha._attention.options import Options
from jax_fmha._core.auto_axes import Result, by_shards
from jax_fmha._core.custom_call import Splits
from jax_fmha._core.sharding import Named


def _costly_labels(arrays: Named, options: Options) -> list[Hashable]:
    """Those that a large array lacks, or has too few of, so that a needless split would copy it."""
    if options.page_size:  # A pool may fill most of a device, and is split only where no copy can come of it.
        return []
    large = [x for name, x in arrays.items() if name in BROADCAST]
    batch = (axis for axis, size in enumerate(batch_of(arrays)) if any(x.shape[axis] != size for x in large))
    return [*batch, HEADS]


def splits_of(arrays: Named, options: Options) -> Splits:
    axes, costly = options.auto_axes, _costly_labels(arrays, options)
    large = {name: x for name, x in arrays.items() if name in BROADCAST and name not in TABLES}
    heads = [x.shape[batch_rank(arrays) + own_labels(name).index(HEADS)] for name, x in large.items()]
    if options.page_size:
        return {HEADS: math.gcd(axes.devices, *heads)}
    free = 1 if arrays.keys() & {TABLES[0], "qkv"} else math.gcd(axes.devices, *heads)
    splits = axes.splits(enumerate(batch_of(arrays)), costly)
    return splits | {HEADS: math.lcm(free, math.gcd(axes.shards(HEADS), arrays["query"].shape[-2]))}


def for_each_sharding(call: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that takes the arrays first and the options last, and calls `splits_of`."""

    def each_way(arrays: Named, *rest: Any) -> Result:
        *others, options = rest
        labels = labels_of(arrays, ())
        return by_shards(
            options.auto_axes,
            _costly_labels(arrays, options),
            # The flags may be a constant, which has no sharding.
            [(x, labels[name]) for name, x in arrays.items() if name != "key_flags"],
            lambda axes: splits_of(arrays, options.with_axes(axes)),
            lambda axes: call(arrays, *others, options.with_axes(axes)),
        )

    return each_way


def in_place_qkv(arrays: Named, shards: int) -> Named:
    """Keeps `qkv` only if the heads are not split, for a piece of it is not a piece of each of its parts."""
    return {name: x for name, x in arrays.items() if primal(name) != "qkv" or shards == 1}


def with_key_heads(arrays: Named, shards: int) -> Named:
    """Repeats key heads, where there are too few for each shard to have its own."""
    arrays = in_place_qkv(arrays, shards)
    repeats = shards // math.gcd(shards, arrays["key"].shape[-2])
    names = arrays.keys() & {"key", "value", "d_key", "d_value", "key_center", "key_flags"}
    return arrays | {name: jnp.repeat(arrays[name], repeats, -2) for name in sorted(names) if repeats > 1}
