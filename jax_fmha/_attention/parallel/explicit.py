"""Attention over Explicit mesh axes: each device takes its own examples and heads."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._attention.layout import QKV
from jax_fmha._attention.operands import HEADS, Names, labels_of, own_labels, primal, result_types
from jax_fmha._attention.options import Options
from jax_fmha._core.sharding import Named, Placement, sharded_like, spec_of


def placement_of(avals: Mapping[str, Any], wanted: Names) -> Placement:
    labels = labels_of(avals, wanted)
    for name, aval in avals.items():
        if any(label is None and axes for label, axes in zip(labels[name], spec_of(aval), strict=False)):
            if "query_starts" in avals:
                raise ValueError(
                    f"a flat batch can be sharded only over its heads, but {name} has {aval.sharding.spec} "
                    f"for shape {aval.shape}; reshard it, or give each device its own batch with shard_map"
                )
            raise ValueError(
                f"{name} can be sharded over its batch dims and heads, but got {aval.sharding.spec} "
                f"for shape {aval.shape}; reshard it, or use ring_attention for a sharded sequence"
            )
    return Placement(avals, labels)


def with_sharded_qkv_split(stored: Named, options: Options) -> tuple[Named, Options]:
    """Where heads are sharded, a device needs some of the query's, the key's and the value's, which no shard
    of `qkv` has. The call then takes the three apart."""
    if "qkv" not in stored:
        return stored, options
    layout, batch = options.layout, range(stored["qkv"].ndim - 3)
    labels = {name: layout.swapped_axes(name, (*batch, *own_labels(name))) for name in stored}
    if Placement({name: jax.typeof(x) for name, x in stored.items()}, labels).shards(HEADS) == 1:
        return stored, options

    def split(qkv: jax.Array) -> Named:
        parts = layout.unpacked({"qkv": qkv})
        return {name: layout.swapped(name, parts[name]) for name in QKV}

    rest = dict(stored)
    parts = sharded_like(rest["qkv"], split, rest.pop("qkv"))
    apart = dataclasses.replace(options, layout=dataclasses.replace(layout, qkv_key_heads=0))
    return {name: parts[name] for name in QKV} | rest, apart


def on_each_shard(
    function: Callable[[Named], Named], arrays: Named, wanted: Names, options: Options
) -> Named:
    placement = placement_of({name: jax.typeof(x) for name, x in arrays.items()}, wanted)
    shards, key_heads = placement.shards(HEADS), arrays["key"].shape[-2]

    def with_own_key_heads(arrays: Named) -> Named:
        """The shards do not divide the key heads, so each has them all, and picks those of its queries."""
        count = math.lcm(key_heads, shards) // shards
        own = (lax.axis_index(placement.axes[HEADS]) * count + jnp.arange(count, dtype=jnp.int32)) // (
            count * shards // key_heads
        )
        found = function(
            arrays | {name: x[..., own, :] for name, x in arrays.items() if primal(name) in ("key", "value")}
        )
        for name in {"d_key", "d_value"} & set(wanted):
            x = found[name]
            found[name] = (
                jnp.zeros_like(x, shape=(*x.shape[:-2], key_heads, x.shape[-1])).at[..., own, :].add(x)
            )
        return found

    local = with_own_key_heads if key_heads > 1 and key_heads % shards else function
    return placement.on_each_shard(local, arrays, result_types(arrays, wanted, options))
