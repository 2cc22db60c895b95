"""The variables of a layer whose kernel is stored folded: their axis names, and how they are restored.

A state dict may hold such a layer as it was before it was quantized. It is then restored as that: with its
float kernel as an `nnx.Param`, and with no adapter.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha._quantized.io.entries import join
from jax_fmha._quantized.io.state_dict import RESTORER, Restorer
from jax_fmha._quantized.weight import QuantizedWeight
from jax_fmha.flax._contraction import Folding
from jax_fmha.flax._quantized_nnx import QuantizedKernel, metadata_of, placed_by, quantized_kernel

Entries = tuple[Any, ...]


def _entries(sharding: Any, rank: int) -> Entries:
    """At least `rank` of them, from a NamedSharding, a PartitionSpec, a tuple of names or None."""
    entries = tuple(getattr(sharding, "spec", sharding) or ())
    return entries + (None,) * (rank - len(entries))


def _with_last(sharding: Any, rank: int, change: Callable[[Entries], Entries]) -> Any:
    """`sharding` with its last `rank` entries changed. Those before them belong to a stack of layers."""
    old = _entries(sharding, rank)
    new = (*old[:-rank], *change(old[-rank:]))
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=jax.P(*new))
    return jax.P(*new) if isinstance(sharding, jax.P) else new


def spec_of_kernel(kernel: nnx.Variable[Any], rank: int) -> Entries:
    """How the last `rank` dims are sharded, or else are meant to be."""
    value, named = kernel.get_value(), kernel.get_metadata("out_sharding", None)
    if any(actual := _entries(placed_by(value) or jax.typeof(value).sharding, value.ndim)[-rank:]):
        return actual
    if not isinstance(named, jax.NamedSharding):
        named = nnx.get_partition_spec(kernel).get_value()  # This applies the rules for logical names.
    return _entries(named, rank)[-rank:]


@dataclasses.dataclass(frozen=True)
class _KernelRestorer(Restorer):
    folding: Folding
    names: Entries  # Of the float kernel's dims.

    def as_saved(self, box: Any, name: str, saved: Mapping[str, Any]) -> Any:
        if isinstance(saved.get(name), QuantizedWeight | None):
            return box
        weight, rank = box.get_value(), len(self.folding.sharded)
        metadata = {key: x for key, x in box.get_metadata().items() if key != RESTORER}
        if metadata.get("out_sharding"):
            metadata["out_sharding"] = _with_last(metadata["out_sharding"], rank, lambda _: self.names)
        shape = weight.shape[:-rank] + self.folding.shape
        return nnx.Param.from_metadata(jax.ShapeDtypeStruct(shape, weight.dtype), metadata)


@dataclasses.dataclass(frozen=True)
class _AdapterRestorer(Restorer):
    def as_saved(self, box: Any, name: str, saved: Mapping[str, Any]) -> Any:
        layer = name.rpartition(".")[0]
        a, b, kernel = (saved.get(join(layer, field)) for field in ("lora_a", "lora_b", "kernel"))
        is_absent = a is None and b is None and not isinstance(kernel, QuantizedWeight)
        return jax.tree.map(lambda _: None, box) if is_absent else box


def folded_kernel(
    kernel: nnx.Variable[Any], folding: Folding, format: FormatLike, block_size: BlockSize
) -> QuantizedKernel:
    value, metadata, rank = kernel.get_value(), metadata_of(kernel), len(folding.shape)

    def folded(sharding: Any) -> Any:
        return _with_last(sharding, rank, lambda entries: tuple(entries[i] for i in folding.sharded))

    metadata[RESTORER] = _KernelRestorer(folding, _entries(metadata.get("out_sharding"), rank)[-rank:])
    if metadata.get("out_sharding"):
        metadata["out_sharding"] = folded(metadata["out_sharding"])
    matrices = folding.fold(value)
    if (sharding := placed_by(value)) is not None:
        whole = sharding.update(spec=jax.P(*_entries(sharding, value.ndim)))
        matrices = jax.device_put(matrices, folded(whole))
    return quantized_kernel(matrices, metadata, format, block_size, kernel.eager_sharding)


def adapter_factor(value: Array) -> nnx.Variable[Any]:
    """An optimizer's moments inherit the metadata, and so are restored in the same way."""
    metadata: dict[str, Any] = {RESTORER: _AdapterRestorer()}
    return nnx.LoRAParam(value, **metadata)
