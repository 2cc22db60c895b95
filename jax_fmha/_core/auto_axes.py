"""Lets a lowering depend on how XLA shards a call over Auto axes, which XLA decides only afterwards.

The lowering emits a branch for each possible sharding, and selects one by an index that XLA constant-folds
after SPMD partitioning, which leaves the others dead. Every branch is correct under any sharding.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from jax_fmha._core.sharding import Labels

Result = TypeVar("Result")
Counts = tuple[int, ...]

MAX_BRANCHES = 16  # XLA partitions them all.
_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class AutoAxes:
    """The mesh axes that XLA may shard a call over, and the sharding that one branch assumes."""

    mesh: AbstractMesh = _NO_MESH
    counts: tuple[tuple[Hashable, int], ...] = ()  # Shard counts of some labels (see sharding.py).

    @classmethod
    def of(cls, context: Any) -> "AutoAxes":
        program = context.module_context.axis_context
        meshes = (*(aval.sharding.mesh for aval in context.avals_in), getattr(program, "abstract_mesh", None))
        unnamed = AbstractMesh((getattr(program, "num_devices", 1),), ("devices",))
        return cls(next((mesh for mesh in meshes if mesh is not None and not mesh.empty), unnamed))

    @property
    def sizes(self) -> Counts:
        return tuple(self.mesh.shape[axis] for axis in self.mesh.auto_axes)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)

    def shards(self, label: Hashable) -> int:
        """A label with no count is assumed to be sharded over all the remaining devices."""
        counts = dict(self.counts)
        return counts.get(label, self.devices // math.prod(counts.values()))

    def splits(
        self, sizes: Iterable[tuple[Hashable, int]], costly: Sequence[Hashable]
    ) -> dict[Hashable, int]:
        """Cuts a costly label exactly as XLA shards it, and the others as finely as it might."""
        return {
            label: common_shards(self.shards(label) if label in costly else self.devices, size)
            for label, size in sizes
        }


def most_shards(devices: int, suits: Callable[[int], bool]) -> int:
    return next(
        count for count in range(devices, 0, -1) if count == 1 or (devices % count == 0 and suits(count))
    )


def common_shards(devices: int, size: int) -> int:
    """Their greatest common divisor, where the size may be symbolic."""
    return most_shards(devices, lambda count: size % count == 0)


def _shardings(sizes: Counts, labels: int) -> list[Counts]:
    """The labels' shard counts, for each assignment of every mesh axis to one label or to none."""
    shardings = {(1,) * labels}
    for size in sizes:
        shardings |= {(*x[:i], x[i] * size, *x[i + 1 :]) for x in shardings for i in range(labels)}
    return sorted(shardings)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


@functools.cache
def _nearest_shardings(sizes: Counts, labels: int) -> list[int]:
    """For each combination of measured shard counts, the index of the smallest sharding that includes them.
    Where labels compete for a mesh axis, the last label wins."""
    shardings = np.array(_shardings(sizes, labels))
    return [
        np.lexsort([-shardings.prod(1), *np.gcd(shardings, found).T])[-1]
        for found in itertools.product(_divisors(math.prod(sizes)), repeat=labels)
    ]


def _shard_count(label: Hashable, arrays: Iterable[tuple[Array, Labels]], axes: AutoAxes) -> Array:
    """Measures the label's shard count by reducing zeros, sharded like it, with an initial value of 1: each
    shard's partial sum adds that 1, and so does the final sum."""
    having = [(x, labels.index(label)) for x, labels in arrays if label in labels]
    most = max(common_shards(axes.devices, x.shape[axis]) for x, axis in having)
    marks = [
        x.astype(bool)
        .any([i for i in range(x.ndim) if i != axis])
        .reshape(most, x.shape[axis] // most)
        .any(1)
        for x, axis in having
        if x.shape[axis] % most == 0
    ]
    # The constraint hides the False until after partitioning, or XLA would fold `marks` away too early.
    mesh = jax.typeof(having[0][0]).sharding.mesh
    false = lax.with_sharding_constraint(False, jax.NamedSharding(axes.mesh if mesh.empty else mesh, jax.P()))
    # XLA folds the collective away only if it is an all-gather of vectors, as for a two-operand reduce.
    # Each shard must reduce two elements, or XLA leaves out the initial value.
    zeros = lax.broadcast((functools.reduce(jnp.logical_or, marks) & false).astype(jnp.int32), (2, 2))
    one = np.int32(1)
    sums = lax.reduce((zeros, zeros), (one, one), lambda a, b: (a[0] + b[0], a[1] + b[1]), (1, 2))
    return jnp.minimum(*sums)[0] - 1  # 0 if it is not sharded.


def by_shards(
    axes: AutoAxes,
    labels: Sequence[Hashable],
    arrays: Sequence[tuple[Array, Labels]],
    plan: Callable[[AutoAxes], Any],
    run: Callable[[AutoAxes], Result],
) -> Result:
    """Calls `run` with the shard counts of `labels` in `arrays`. Shardings with equal `plan` share a branch.

    List first the labels whose count is costliest to overestimate: on a large mesh, the last are not counted.
    """
    for count in range(len(labels), -1, -1):
        shardings = _shardings(axes.sizes, count)
        assumed = [dataclasses.replace(axes, counts=tuple(zip(labels, x, strict=False))) for x in shardings]
        plans = list(map(plan, assumed))
        first_alike = list(map(plans.index, plans))
        if len(branches := sorted(set(first_alike))) <= MAX_BRANCHES:
            break
    if len(branches) == 1:
        return run(assumed[0])
    table = np.searchsorted(branches, first_alike)[_nearest_shardings(axes.sizes, count)].astype(np.int32)
    divisors, entry = np.array(_divisors(axes.devices), np.int32), jnp.int32(0)
    for label in labels[:count]:
        rank = (divisors < _shard_count(label, arrays, axes)).sum(dtype=jnp.int32)
        entry = entry * len(divisors) + rank
    index = lax.dynamic_index_in_dim(table, entry, keepdims=False)
    # Not `lax.switch`, which XLA keeps if any of its branches has a collective.
    return jax.tree.map(functools.partial(lax.select_n, index), *(run(assumed[i]) for i in branches))
