"""Swaps the linear layers of an nnx model for quantized ones."""

from typing import Any, TypeVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha.flax._quantized_nnx import QuantizedLinear

Model = TypeVar("Model", bound=nnx.Module)


def _swapped(value: Any, replacements: dict[int, QuantizedLinear]) -> Any:
    """`value` with the layers in it replaced, or the same object if it has none."""
    if isinstance(value, nnx.Pytree | nnx.Variable) or jax.tree_util.all_leaves([value]):
        return replacements.get(id(value), value)
    if isinstance(value, dict):  # Rebuilding it as a pytree would sort its keys.
        value.update({key: _swapped(x, replacements) for key, x in value.items()})
        return value
    old, structure = jax.tree.flatten(value, is_leaf=lambda x: x is not value)
    new = [_swapped(x, replacements) for x in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else jax.tree.unflatten(structure, new)


def quantize_model(
    model: Model,
    format: FormatLike = "dynamic8",
    *,
    block_size: BlockSize = "auto",
    filter: nnx.filterlib.Filter = ...,
    dtype: DTypeLike | None = None,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    implementation: str | None = None,
    rngs: nnx.Rngs | None = None,
) -> Model:
    """Replaces each `nnx.Linear` in `model` with a `QuantizedLinear`, in place, and returns `model`.

    Shared layers stay shared and stacked ones stacked. Subclasses of `nnx.Linear` are left alone, since
    they may compute something else. Each new layer keeps the old one's options, attributes and metadata.
    After an error the model is unchanged.

    Args:
        model: an nnx module. Pass `nnx.clone(model)` to keep the original.
        format, block_size: as in `jax_fmha.quantize`.
        filter: which layers: an nnx filter, such as `nnx.PathContains("mlp")` or `lambda path, layer: ...`.
        dtype: what the new layers cast their input to; by default each keeps its own `dtype`.
        lora_rank, lora_alpha, implementation: as in `QuantizedLinear`.
        rngs: needed only for adapters.

    Raises:
        ValueError: if there is no layer to replace.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, but got {type(model).__name__}")
    if type(model) is nnx.Linear:
        raise TypeError(
            "model must contain its layers, but is one nnx.Linear; use QuantizedLinear.from_linear"
        )
    is_chosen = nnx.filterlib.to_predicate(filter)
    nodes = [(path, x) for path, x in nnx.iter_graph(model, graph=True) if isinstance(x, nnx.Pytree)]
    linears = [(path, x) for path, x in nodes if type(x) is nnx.Linear]
    if not linears:
        raise ValueError(
            f"model must contain an nnx.Linear, but this {type(model).__name__} has none; subclasses of "
            "nnx.Linear, nnx.LinearGeneral and layers that are already quantized are left alone"
        )
    replacements = {}
    for path, node in linears:
        if is_chosen(path, node):
            replacement = QuantizedLinear.from_linear(
                node,
                format,
                block_size=block_size,
                dtype=node.dtype if dtype is None else dtype,
                lora_rank=lora_rank,
                lora_alpha=lora_alpha,
                implementation=implementation,
                rngs=rngs,
            )
            replacement.bias = node.bias  # The variable itself, which may be tied.
            replacements[id(node)] = replacement
    if not replacements:
        raise ValueError(
            f"filter must choose a layer, but {filter!r} chooses none of the model's {len(linears)}, whose "
            f"paths are such as {linears[0][0]}"
        )
    for holder in (replacements.get(id(x), x) for _, x in nodes):
        for name, value in list(vars(holder).items()):
            if (swapped := _swapped(value, replacements)) is not value:
                setattr(holder, name, swapped)
    return model
