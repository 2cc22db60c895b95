"""Lets a lowering depend on how XLA shards a call over Auto axes, which XLA decides only afterwards.

The lowering has a branch for each way to shard, and selects one by an index that becomes a constant once XLA
has partitioned the program. XLA then removes the others. Each gives the right result under any sharding.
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
    """The axes that XLA may shard a call over, and what one branch takes it to have done."""

    mesh: AbstractMesh = _NO_MESH
    counts: tuple[tuple[Hashable, int], ...] = ()  # The shards of some labels.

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
        """A label that was not counted may have all the devices that the others leave."""
        counts = dict(self.counts)
        return counts.get(label, self.devices // math.prod(counts.values()))


def most_shards(devices: int, suits: Callable[[int], bool]) -> int:
    return next(
        count for count in range(devices, 0, -1) if count == 1 or (devices % count == 0 and suits(count))
    )


def common_shards(devices: int, size: int) -> int:
    """Their greatest common divisor, where the size may be symbolic."""
    return most_shards(devices, lambda count: size % count == 0)


def _shardings(sizes: Counts, labels: int) -> list[Counts]:
    """The labels' shards, for each way to give every mesh axis to one label or to none."""
    shardings = {(1,) * labels}
    for size in sizes:
        shardings |= {(*x[:i], x[i] * size, *x[i + 1 :]) for x in shardings for i in range(labels)}
    return sorted(shardings)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


@functools.cache
def _nearest_shardings(sizes: Counts, labels: int) -> list[int]:
    """For any counts, in order, the least way that keeps those shards. Where labels compete for an axis, the
    last keeps its own."""
    shardings = np.array(_shardings(sizes, labels))
    return [
        np.lexsort([-shardings.prod(1), *np.gcd(shardings, found).T])[-1]
        for found in itertools.product(_divisors(math.prod(sizes)), repeat=labels)
    ]


def _shard_count(label: Hashable, arrays: Iterable[tuple[Array, Labels]], axes: AutoAxes) -> Array:
    """The label's shards. It is a sum of zeros that are sharded like the label: each shard starts its part
    from the initial value, and so does the sum of the parts."""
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
    # Until it has partitioned the program, XLA cannot see through the constraint and drop the marks.
    mesh = jax.typeof(having[0][0]).sharding.mesh
    false = lax.with_sharding_constraint(False, jax.NamedSharding(axes.mesh if mesh.empty else mesh, jax.P()))
    # XLA folds the parts' exchange away only if it is an all-gather, which two operands make it, of vectors.
    # A shard's sum needs two terms, or XLA leaves out the initial value.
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
    """`run`, told how many shards each of `labels` has in `arrays`. Ways with equal plans share a branch.

    The labels for which too high a count costs most come first: on a large mesh, the last are not counted.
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
    # Not a switch, which XLA keeps if any of its branches has a collective.
    return jax.tree.map(functools.partial(lax.select_n, index), *(run(assumed[i]) for i in branches))
