"""Attention over Explicit mesh axes: each device takes its own examples and heads."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._attention.operands import HEADS, Names, labels_of, primal, result_types
from jax_fmha._attention.options import Options
from jax_fmha._core.sharding import Named, Placement, spec_of


def placement_of(avals: Mapping[str, Any], wanted: Names) -> Placement:
    labels = labels_of(avals, wanted)
    for name, aval in avals.items():
        if any(label is None and axes for label, axes in zip(labels[name], spec_of(aval), strict=False)):
            raise ValueError(
                f"{name} can be sharded over its batch dims and heads, but got {aval.sharding.spec} "
                f"for shape {aval.shape}; reshard it, or use ring_attention for a sharded sequence"
            )
    return Placement(avals, labels)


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
