"""Joins weights along their outputs, without decoding them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized.formats.minifloat import NAN_BYTE
from jax_fmha._quantized.layout import Layout

_COMMON_FIELDS = ("table", "input_order")  # To all outputs.
_REMEDY = "multiply by each in turn"

Arrays = dict[str, Array]


class Part(NamedTuple):
    """A weight's fields."""

    arrays: Arrays
    layout: Layout
    format: str
    dtype: np.dtype

    def traits(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "bits": self.layout.bits,
            "shape before the outputs": (*self.arrays["codes"].shape[:-2], self.layout.inputs),
            "block size": self.layout.block_size,
            "skew": self.layout.skew,
            "dtype": self.dtype,
            "arrays": list(self.arrays),
        }


def _check_alike(parts: list[Part]) -> None:
    if not parts:
        raise ValueError(
            "weights must have at least one weight, but is empty; give a list of the weights to join"
        )
    first = parts[0]
    for i, part in enumerate(parts):
        for (trait, own), expected in zip(part.traits().items(), first.traits().values(), strict=True):
            if own != expected:
                raise ValueError(
                    f"weights[{i}] must have the {trait} of weights[0], {expected}, but got {own}; "
                    f"quantize them alike, or {_REMEDY}"
                )
        for field in filter(part.arrays.__contains__, _COMMON_FIELDS):
            both = part.arrays[field], first.arrays[field]
            if not any(isinstance(x, jax.core.Tracer) for x in both) and not np.array_equal(*both):
                raise ValueError(
                    f"weights[{i}] must have the {field} of weights[0], but has another; {_REMEDY}"
                )
        layout = part.layout
        if i < len(parts) - 1 and layout.outputs * layout.skew % layout.block_size:
            raise ValueError(
                f"weights[{i}] must end with a whole block, since its blocks straddle outputs, but has "
                f"{layout.inputs} x {layout.outputs} values in blocks of {layout.block_size}; {_REMEDY}"
            )


def _nan_unless_alike(own: Arrays, first: Arrays) -> Arrays:
    """The values of traced arrays could not be checked."""
    scales = own["scales"]
    for field in filter(own.__contains__, _COMMON_FIELDS):
        agrees = jnp.all(own[field] == first[field], -1)[..., None, None]
        scales = jnp.where(agrees, scales, NAN_BYTE if scales.dtype == np.uint8 else np.nan)
    return own | {"scales": scales}


@one_program("outputs", "width")
def _joined(weights: list[Arrays], outputs: tuple[int, ...], width: int) -> Arrays:
    first = weights[0]
    weights = [_nan_unless_alike(own, first) for own in weights]

    def joined(field: str) -> Array:
        columns = [own[field][..., :count] for own, count in zip(weights, outputs, strict=True)]
        if len({x.dtype for x in columns}) > 1:  # As for GGUF's K types, whose scales' width varies.
            columns = [x.astype(np.float32) for x in columns]
        padding = jnp.zeros_like(columns[0], shape=(*columns[0].shape[:-1], width - sum(outputs)))
        return jnp.concatenate([*columns, padding], -1)

    return {field: x if field in _COMMON_FIELDS else joined(field) for field, x in first.items()}


def concatenate(parts: list[Part]) -> Part:
    _check_alike(parts)
    first, outputs = parts[0], tuple(part.layout.outputs for part in parts)
    layout = dataclasses.replace(first.layout, outputs=sum(outputs))
    arrays = sharded_like(
        first.arrays["codes"], lambda x: _joined(x, outputs, layout.width), [part.arrays for part in parts]
    )
    return first._replace(arrays=arrays, layout=layout)
