"""Sharding in JAX's types: Explicit mesh axes, and varying manual axes under `shard_map`.

An operation gives each dim that it can be sharded along a *label*, like an einsum subscript, which its arrays
share. A batch dim's label is its index.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jax_fmha._core.dtypes import sum_dtype

Tree = TypeVar("Tree")
Shape = tuple[int, ...]
Labels = tuple[Hashable | None, ...]
MeshAxes = tuple[Hashable, ...]
Named = dict[str, Array]


def varying_alike(arrays: Tree, others: Any = None) -> Tree:
    """Under `shard_map`, casts each array to vary over every axis that any of `arrays` or `others` does."""

    def axes_of(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves((arrays, others))))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(more), to="varying") if (more := axes - axes_of(x)) else x, arrays
    )


def spec_of(aval: ShapedArray) -> jax.P:
    """An operand's PartitionSpec. No operation takes unreduced axes, which a reduced array's gradient has."""
    spec = aval.sharding.spec
    if spec.reduced or spec.unreduced or aval.manual_axis_type.unreduced:
        raise ValueError(
            f"jax_fmha takes no array with reduced or unreduced mesh axes, but got {aval}; first give it a "
            "sharding without them, with jax.reshard, or in shard_map with jax.lax.psum"
        )
    return spec


def _resharded(x: Array, aval: ShapedArray) -> Array:
    own = jax.typeof(x).sharding
    if own.spec == aval.sharding.spec:
        return x
    # Outside `jax.set_mesh`, an array that was never placed has no mesh.
    return jax.reshard(x, own.update(spec=aval.sharding.spec) if aval.sharding.mesh.empty else aval.sharding)


def replicated(x: Array) -> Array:
    aval = jax.typeof(x)
    return jax.reshard(x, aval.sharding.update(spec=jax.P())) if any(spec_of(aval)) else x


def like(tangent: Array, primal: Array) -> Array:
    """A tangent must have its primal's shape and sharding, though it may depend on fewer operands."""
    return _resharded(jnp.broadcast_to(tangent, primal.shape), jax.typeof(primal))


def summed_to(x: Array, aval: ShapedArray) -> Array:
    """Transposes a broadcast: sums, casts and reshards the cotangent `x` to `aval`, which has its rank."""
    if axes := [axis for axis, size in enumerate(aval.shape) if size != x.shape[axis]]:
        x = x.sum(axes, sum_dtype(x.dtype), keepdims=True)
    return _resharded(x.astype(aval.dtype), aval)


class Placement:
    """The Explicit mesh axes that each label is sharded over. The first array to use a label or an axis
    decides, and the others are resharded to agree."""

    def __init__(self, avals: Mapping[str, ShapedArray], labels: Mapping[str, Labels]) -> None:
        self.labels = labels
        self.axes: dict[Hashable, MeshAxes] = {}
        self.mesh = max((aval.sharding.mesh for aval in avals.values()), key=lambda mesh: not mesh.empty)
        for name, aval in avals.items():
            for label, entry in zip(labels[name], spec_of(aval), strict=False):
                axes = entry if isinstance(entry, tuple) else (entry,)
                if (
                    None not in (label, entry)
                    and label not in self.axes
                    and not set(axes) & set(self._used())
                ):
                    self.axes[label] = axes

    def _used(self) -> MeshAxes:
        return sum(self.axes.values(), ())

    def shards(self, label: Hashable) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes.get(label, ()))

    def _entries(self, name: str, shape: Shape) -> list[MeshAxes]:
        """A dim that the shard count does not divide, such as one of size 1, is replicated."""
        return [
            self.axes.get(label, ()) if size % self.shards(label) == 0 else ()
            for label, size in zip(self.labels[name], shape, strict=True)
        ]

    def spec(self, name: str, shape: Shape) -> jax.P:
        return jax.P(*(axes or None for axes in self._entries(name, shape)))

    def aval(self, name: str, result: jax.ShapeDtypeStruct, operand: ShapedArray) -> ShapedArray:
        sharding = NamedSharding(self.mesh, self.spec(name, result.shape))
        return operand.update(shape=result.shape, dtype=result.dtype, sharding=sharding, weak_type=False)

    def on_each_shard(
        self, function: Callable[[Named], Named], arrays: Named, results: Mapping[str, Any]
    ) -> Named:
        """Runs `function` under `shard_map`. A result is summed over the axes that it is not sharded on."""
        if not self.axes:
            return function(arrays)

        def local(arrays: Named) -> Named:
            found = varying_alike(function(arrays := varying_alike(arrays)), arrays)
            kept = {name: sum(self._entries(name, x.shape), ()) for name, x in results.items()}
            return {
                name: lax.psum(found[name], tuple(a for a in self._used() if a not in kept[name]))
                for name in results
            }

        in_specs, out_specs = (
            {name: self.spec(name, x.shape) for name, x in xs.items()} for xs in (arrays, results)
        )
        arrays = {
            name: jax.reshard(x, NamedSharding(self.mesh, in_specs[name])) for name, x in arrays.items()
        }
        # With none named, JAX takes every axis but those that a `vmap` holds, which it refuses by name.
        names = set() if self.mesh.are_all_axes_explicit else set(self.mesh.explicit_axes)
        whole = jax.shard_map(
            local, mesh=self.mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names=names
        )
        return whole(arrays)


def _may_be_sharded(aval: ShapedArray) -> bool:
    """A `vmap` hides the dim that it maps, which may be sharded. In `shard_map` the type alone decides, since
    JAX cannot differentiate or map `auto_axes` there."""
    mesh = aval.sharding.mesh
    return any(spec_of(aval)) or bool(mesh.explicit_axes and not mesh.manual_axes)


def sharded_like(model: Array, function: Callable[..., Tree], *arrays: Any) -> Tree:
    """Calls plain JAX that has no sharding rule for Explicit axes, under `auto_axes`. Results that have the
    rank of `model` are sharded like it, and the others are replicated."""
    aval, avals = jax.typeof(model), map(jax.typeof, jax.tree.leaves((model, arrays)))
    if (mesh := next((x.sharding.mesh for x in avals if _may_be_sharded(x)), None)) is None:
        return function(*arrays)
    placement = Placement({"model": aval}, {"model": tuple(range(aval.ndim))})

    def spec(x: jax.ShapeDtypeStruct) -> jax.P:
        return placement.spec("model", x.shape) if x.ndim == aval.ndim else jax.P()

    results = jax.eval_shape(
        function, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    )

    @jax.jit
    def automatic(*arrays: Any) -> Tree:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(spec, results))(*arrays)

    return automatic(*arrays)
