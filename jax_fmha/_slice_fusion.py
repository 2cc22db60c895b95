"""Limits what XLA's dynamic-slice fusion does to a custom call.

The fusion folds slices of the operands, and updates that take the results, into the call's pointers. Slices
are worth keeping: `scan` then reads stacked weights and caches with no copy. An optimization barrier stops
the fusion, and costs a copy only where it would have folded something. Each array gets its own, because the
fusion can look through a barrier on a tuple.
"""

import math
from collections.abc import Collection, Sequence

import jax
from jax import Array

# Earlier releases have the fusion only behind a flag, and it crashes there: it takes no constant operand, and
# gives a handler's initialize stage the wrong buffers.
_CAN_FOLD_SLICES = jax.__version_info__ >= (0, 11, 1)


def _barrier(x: Array) -> Array:
    return jax.lax.optimization_barrier(x) if x.size != 0 else x


def _likely_size(x: Array) -> int:
    return math.prod(1024 if jax.export.is_symbolic_dim(size) else size for size in x.shape)


def operands(arrays: Sequence[Array], unrelated: Collection[int]) -> list[Array]:
    """XLA fails to compile a call that folds both a slice and a slice of that, as `x[:, -1:]` and `x` are if
    `x` is scanned over. Arrays of one size cannot nest, so only the largest of each dtype stay in place, and
    those at the `unrelated` positions, which share their values with no other."""
    related = sorted((x for i, x in enumerate(arrays) if i not in unrelated), key=_likely_size)
    largest = {x.dtype: x.size for x in related}
    return [
        x if _CAN_FOLD_SLICES and (i in unrelated or x.size == largest[x.dtype]) else _barrier(x)
        for i, x in enumerate(arrays)
    ]


def results(arrays: Sequence[Array]) -> list[Array]:
    """With an update folded in, a result may lie on an operand or be misaligned, and the call be cloned."""
    return [_barrier(x) for x in arrays]
