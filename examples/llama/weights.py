"""A checkpoint's weights: a float one is `[..., out, in]`, and a quantized one `[..., in, out]`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha import QuantizedWeight

Weight = Array | QuantizedWeight
# Loads a tensor by its name in transformers, and the shape that it has there as floats.
# A layer's experts are one stack, such as `mlp.experts.up_proj.weight`.
Tensors = Callable[[str, tuple[int, ...]], Weight]

_FLOATS = ("bfloat16", "float16", "float32")


def read(path: Path, entries: Mapping[str, Weight], name: str, shape: tuple[int, ...]) -> Weight:
    if name not in entries:
        raise ValueError(f"{path} has no tensor {name}")
    x = entries[name]
    own = (*x.shape[:-2], x.shape[-1], x.shape[-2]) if isinstance(x, QuantizedWeight) else x.shape
    if own != shape or x.dtype.name not in _FLOATS:
        raise ValueError(
            f"{name} in {path} must be quantized or float {list(shape)} to fit the model's config, "
            f"but is {x.dtype} {list(own)}"
        )
    return x


def take_outputs(weight: Weight, indices: Array) -> Weight:
    """Some outputs of one weight, in a new order. No value changes."""
    if not isinstance(weight, QuantizedWeight):
        return weight[indices]
    if weight.layout.skew:
        raise ValueError("an embedding's quantized blocks must not straddle tokens; keep it unquantized")
    layout = dataclasses.replace(weight.layout, outputs=len(indices))
    columns = jnp.pad(indices, (0, layout.width - layout.outputs))
    # Its matrices have a column for each output. A table or an input order is a vector, and common to all.
    taken = jax.tree.map(lambda x: x[:, columns] if x.ndim == 2 else x, weight)
    return dataclasses.replace(taken, layout=layout)


def concatenate(first: Weight, second: Weight) -> Weight | None:
    """Along the outputs. None if they differ in kind, such as in their GGUF types or their act-orders."""
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        try:
            return QuantizedWeight.concatenate([first, second])
        except ValueError:
            return None
    if isinstance(first, QuantizedWeight) or isinstance(second, QuantizedWeight):
        return None
    return jnp.concatenate([first, second], -2)


def stack(name: str, weights: Sequence[Weight]) -> Weight:
    if len(set(map(jax.tree.structure, weights))) > 1:
        raise ValueError(f"{name} must be quantized alike in all experts, since they share one matmul")
    return jax.tree.map(lambda *x: jnp.stack(x), *weights)
