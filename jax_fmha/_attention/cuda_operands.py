"""`Extras` as the kernels read them: with one batch dim, and in the order of cpp/ffi/attention.cc."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha import _extension
from jax_fmha._attention.extras import Extras

Shape = tuple[int, ...]

# Takes the place of an optional operand.
ABSENT = np.empty(0, np.float32)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """How a bias or a mask is read. Its real batch dims are one run, each item of which serves `repeats`
    examples in a row; so a broadcast dim between two real ones has to be filled in."""

    given: Shape
    filled: Shape
    repeats: int

    @classmethod
    def of(cls, shape: Shape, batch: Shape) -> "Pairs":
        real = [axis for axis, size in enumerate(shape[:-3]) if size != 1]
        first, end = (real[0], real[-1] + 1) if real else (0, 0)
        return cls(shape, (*shape[:first], *batch[first:end], *shape[end:]), math.prod(batch[end:]))

    def for_planner(self) -> _extension.PairShape:
        return _extension.PairShape(math.prod(self.filled[:-3]), *self.filled[-3:])

    def summed(self, gradient: Array) -> Array:
        gaps = [axis for axis, size in enumerate(self.given) if size != self.filled[axis]]
        return gradient.sum(gaps, keepdims=True)


def has_bounds(extras: Extras) -> bool:
    return any(x is not None for x in (extras.query_lengths, extras.key_lengths, extras.query_offset))


def operands(extras: Extras, query: Array, key: Array) -> list[Array | np.ndarray]:
    """The arrays that are linear in size are repeated for each example."""
    batch, (queries, heads), keys = query.shape[:-3], query.shape[-3:-1], key.shape[-3]

    def each(x: Array | None, *shape: int) -> Array | np.ndarray:
        return ABSENT if x is None else jnp.broadcast_to(x, (*batch, *shape))

    def pairs(x: Array | None) -> Array | np.ndarray:
        return ABSENT if x is None else jnp.broadcast_to(x, Pairs.of(x.shape, batch).filled)

    limits = (extras.query_lengths, queries), (extras.key_lengths, keys), (extras.query_offset, 0)
    bounds = (jnp.full(batch, default if x is None else x, jnp.int32) for x, default in limits)
    return [
        jnp.stack(list(bounds), -1) if has_bounds(extras) else ABSENT,
        each(extras.query_segments, queries),
        each(extras.key_segments, keys),
        pairs(extras.mask),
        pairs(extras.bias),
        each(extras.slopes, heads),
        each(extras.sinks, heads),
        each(extras.seeds, heads, 2),
    ]
