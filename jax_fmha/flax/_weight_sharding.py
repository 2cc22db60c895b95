"""Derives the shardings of a `QuantizedWeight`'s arrays from that of the float kernel."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax

from jax_fmha._quantized.weight import MATRIX_FIELDS, QuantizedWeight, arrays_of


def specs_of(weight: QuantizedWeight, axes: Iterable[Any], mesh: Any = None) -> Any:
    """`weight` with a PartitionSpec for each array, from the `axes` of a kernel `[..., in, out]`.

    A dim is replicated if the mesh, by default the current one, does not divide it. So is one that Explicit
    axes would cut within a block, since the matmul refuses that.
    """
    axes, mesh = list(axes), mesh or jax.sharding.get_abstract_mesh()

    def shards(entry: Any) -> int:
        names = entry if isinstance(entry, tuple) else (entry,)
        return math.prod(mesh.shape.get(name, 1) for name in names)

    if mesh.explicit_axes:
        for i, dim in enumerate(range(len(axes))[weight.codes.ndim - 2 : weight.codes.ndim]):
            pieces = (shards(axes[dim]), 1) if i == 0 else (1, shards(axes[dim]))
            axes[dim] = axes[dim] if weight.layout.shard(*pieces) else None

    def spec(x: Any) -> jax.P:
        entries = [
            None if size % shards(entry) else entry for entry, size in zip(axes, x.shape, strict=False)
        ]
        if x.shape[-2] == 1 and len(entries) > (inputs := x.ndim - 2):  # One block for all the inputs.
            entries[inputs] = None
        return jax.P(*entries)

    # The other arrays are vectors that every shard of a weight needs whole.
    vector = jax.P(*tuple(spec(weight.codes))[: weight.codes.ndim - 2], None)
    specs: dict[str, Any] = {
        field: spec(x) if field in MATRIX_FIELDS else vector for field, x in arrays_of(weight).items()
    }
    return dataclasses.replace(weight, **specs)


def shardings_of(weight: QuantizedWeight, kernel: jax.NamedSharding) -> Any:
    specs = specs_of(weight, kernel.spec, kernel.mesh)
    return jax.tree.map(
        functools.partial(jax.NamedSharding, kernel.mesh, memory_kind=kernel.memory_kind), specs
    )
