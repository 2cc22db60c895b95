"""Swaps the linear layers of an nnx model for quantized ones."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha.flax._quantized_general import QuantizedEinsum, QuantizedGeneral, QuantizedLinearGeneral
from jax_fmha.flax._quantized_nnx import QuantizedLinear

Model = TypeVar("Model", bound=nnx.Module)
Path = tuple[Any, ...]

_GENERAL: dict[type, type[QuantizedGeneral]] = {
    nnx.LinearGeneral: QuantizedLinearGeneral,
    nnx.Einsum: QuantizedEinsum,
}


def _swapped(value: Any, replacements: dict[int, nnx.Module]) -> Any:
    """`value` with the layers in it replaced, or the same object if it has none."""
    if isinstance(value, nnx.Pytree | nnx.Variable) or jax.tree_util.all_leaves([value]):
        return replacements.get(id(value), value)
    if isinstance(value, dict):  # Rebuilding it as a pytree would sort its keys.
        value.update({key: _swapped(x, replacements) for key, x in value.items()})
        return value
    old, structure = jax.tree.flatten(value, is_leaf=lambda x: x is not value)
    new = [_swapped(x, replacements) for x in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else jax.tree.unflatten(structure, new)


def _candidates(model: nnx.Module, nodes: list[tuple[Path, Any]]) -> list[tuple[Path, Any]]:
    """The `nnx.Linear`s come first, so that their adapters do not depend on which others are chosen."""
    tied = {path for paths in nnx.find_duplicates(model, only=nnx.Variable) for path in paths}
    return [(path, x) for path, x in nodes if type(x) is nnx.Linear] + [
        (path, x)
        for path, x in nodes
        if type(x) in _GENERAL and (*path, "kernel") not in tied and _GENERAL[type(x)].folding_of(x)
    ]


@contextlib.contextmanager
def _with_flat_sizes(layer: Any) -> Iterator[None]:
    """Gives a layer the sizes of an `nnx.Linear`, for a filter. A copy would fail a filter's `is`."""
    if type(layer) is nnx.Linear or not (folding := _GENERAL[type(layer)].folding_of(layer)):
        yield
        return
    attributes, (*_, inputs, outputs) = dict(vars(layer)), folding.weight_shape
    vars(layer).update(in_features=inputs, out_features=outputs, use_bias=layer.bias is not None)
    try:
        yield
    finally:
        vars(layer).clear()
        vars(layer).update(attributes)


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
    precision: PrecisionLike = None,
    rngs: nnx.Rngs | None = None,
) -> Model:
    """Quantizes each `nnx.Linear`, `nnx.LinearGeneral` and `nnx.Einsum` in a model, in place.

    Shared layers stay shared and stacked ones stacked. Subclasses are left alone, since they may compute
    something else, as is a `LinearGeneral` or `Einsum` that is no matmul or whose kernel is tied. Each new
    layer keeps the old one's options, attributes and metadata. After an error the model is unchanged.

    Args:
        model: an nnx module. Pass `nnx.clone(model)` to keep the original.
        format: as in `jax_fmha.quantize`.
        block_size: as in `jax_fmha.quantize`.
        filter: which layers: an nnx filter, such as `nnx.PathContains("mlp")` or `lambda path, layer: ...`.
            To it, every layer's `in_features` and `out_features` are ints: those of the matmul.
        dtype: what the new layers cast their input to; by default each keeps its own `dtype`.
        lora_rank: the rank of a trainable LoRA adapter, or 0 for none.
        lora_alpha: the adapter is scaled by `lora_alpha / lora_rank`; by default it is not scaled.
        implementation: as in `jax_fmha.quantized_matmul`.
        precision: such as `"8bit"`; by default each layer keeps its own.
        rngs: needed only for adapters.

    Returns:
        The same model.

    Raises:
        TypeError: if `model` is not an nnx module, or is itself one of those layers.
        ValueError: if there is no layer to replace.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, but got {type(model).__name__}; in linen, use QuantizedDense, and "
            "for plain arrays, jax_fmha.quantize"
        )
    if type(model) is nnx.Linear or type(model) in _GENERAL:
        remedy = _GENERAL[type(model)].__name__ if type(model) in _GENERAL else "QuantizedLinear.from_linear"
        raise TypeError(f"model must contain its layers, but is one nnx.{type(model).__name__}; use {remedy}")
    is_chosen = nnx.filterlib.to_predicate(filter)
    nodes = [(path, x) for path, x in nnx.iter_graph(model, graph=True) if isinstance(x, nnx.Pytree)]
    if not (layers := _candidates(model, nodes)):
        raise ValueError(
            f"model must contain an nnx.Linear, nnx.LinearGeneral or nnx.Einsum, but this "
            f"{type(model).__name__} has none to replace; subclasses, layers that are already quantized, and "
            "a LinearGeneral or Einsum that is no matmul or has a tied kernel are left alone. For those, "
            "call jax_fmha.quantize on the kernel yourself"
        )
    replacements: dict[int, nnx.Module] = {}
    for path, node in layers:
        with _with_flat_sizes(node):
            if not is_chosen(path, node):
                continue
        convert: Any = _GENERAL.get(type(node), QuantizedLinear.from_linear)
        replacement = replacements[id(node)] = convert(
            node,
            format,
            block_size=block_size,
            dtype=node.dtype if dtype is None else dtype,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            implementation=implementation,
            precision=node.precision if precision is None else precision,
            rngs=rngs,
        )
        replacement.bias = node.bias  # The variable itself, which may be tied.
    if not replacements:
        raise ValueError(
            f"filter must choose a layer, but {filter!r} chooses none of the model's {len(layers)}, whose "
            f"paths are such as {layers[0][0]}; use a part of one, as in nnx.PathContains(name)"
        )
    for holder in (replacements.get(id(x), x) for _, x in nodes):
        for name, value in list(vars(holder).items()):
            if (swapped := _swapped(value, replacements)) is not value:
                setattr(holder, name, swapped)
    return model
