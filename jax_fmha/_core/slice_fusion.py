"""Limits what XLA's dynamic-slice fusion does to a custom call.

It folds slices of the operands, and dynamic-update-slices of the results, into the call's pointers. Slices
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


def _bytes(x: Array) -> int:
    return x.size * x.dtype.itemsize


def likely_bytes(x: Array | jax.ShapeDtypeStruct) -> int:
    return math.prod(1024 if jax.export.is_symbolic_dim(n) else n for n in x.shape) * x.dtype.itemsize


def operands(arrays: Sequence[Array], in_place: Collection[int]) -> list[Array]:
    """XLA fails to compile a call that folds both a slice and a slice of that, as `x` and `x[:, -1:]` are if
    `x` is scanned over. So only the operands at the indices `in_place`, which cannot nest, may be folded (by
    default the largest operand), and others of exactly their size. The rest get a barrier."""
    kept = [arrays[i] for i in in_place] or [max(arrays, key=likely_bytes)]

    def may_fold(i: int) -> bool:
        return i in in_place or all(_bytes(arrays[i]) == _bytes(x) for x in kept)

    return [x if _CAN_FOLD_SLICES and may_fold(i) else _barrier(x) for i, x in enumerate(arrays)]


def results(arrays: Sequence[Array]) -> list[Array]:
    """With an update folded in, a result could alias an operand or be misaligned, and the call be cloned."""
    return [_barrier(x) for x in arrays]
