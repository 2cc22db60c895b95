"""`vmap` of attention's primitives: one call, in which an operand that is not mapped is not copied."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_fmha._attention.layout import Layout
from jax_fmha._attention.operands import HEADS, Names, may_share_heads, own_labels
from jax_fmha._attention.options import Options


def _head_axis(name: str) -> int:
    """Counted from the end."""
    return own_labels(name).index(HEADS) - len(own_labels(name))


def _maps_heads(arrays: dict[str, Array], mapped: set[str]) -> bool:
    """Whether the mapped axis can become the head axis, as for code that is written for a single head. JAX
    has already transposed it to the front, and if it goes back among the heads, XLA drops both transposes."""
    one_head = arrays["query"].ndim == 4 and arrays["query"].shape[-2] == 1
    one_head &= not jax.export.is_symbolic_dim(arrays["query"].shape[0])  # Heads cannot be.
    return (
        one_head and mapped >= {"query", "key", "value"} and all(HEADS in own_labels(name) for name in mapped)
    )


def _as_heads(name: str, x: Array, heads: int) -> Array:
    if HEADS not in own_labels(name):
        return x.squeeze(0)
    if not may_share_heads(name) and x.shape[0] != heads:
        x = jnp.broadcast_to(x, (heads, *x.shape[1:]))
    return jnp.moveaxis(x.squeeze(_head_axis(name)), 0, _head_axis(name))


def batch(
    primitive: Primitive,
    operands: Sequence[Array],
    axes: Sequence[Any],
    *,
    given: Names,
    wanted: Names,
    options: Options,
) -> tuple[Sequence[Array], list[int]]:
    arrays = {
        name: batching.bdim_at_front(x, axis, 1) for name, x, axis in zip(given, operands, axes, strict=True)
    }
    # Each of a vmap's examples has its own results.
    own = {name for name, axis in zip(given, axes, strict=True) if axis is not None} | set(wanted)
    bind, out_axes = functools.partial(primitive.bind, given=given, wanted=wanted), [0] * len(wanted)
    if options.layout != Layout() or not _maps_heads(arrays, own):
        return bind(*arrays.values(), options=options), out_axes

    folded = (_as_heads(name, x, arrays["query"].shape[0]) for name, x in arrays.items())
    results = bind(*folded, options=dataclasses.replace(options, bias_sums=()))
    head_axes = zip(results, map(_head_axis, wanted), strict=True)
    return [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis) for x, axis in head_axes], out_axes
