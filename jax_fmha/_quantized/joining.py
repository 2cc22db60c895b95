"""Concatenates quantized weights along their outputs."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like

if TYPE_CHECKING:
    from jax_fmha._quantized.weight import QuantizedWeight


def _traits(weight: "QuantizedWeight") -> dict[str, Any]:
    return {
        "format": weight.format,
        "bits": weight.layout.bits,
        "shape before the outputs": weight.shape[:-1],
        "block size": weight.layout.block_size,
        "skew": weight.layout.skew,
        "dtype": weight.dtype,
        "dtype of scales": weight.scales.dtype,
    }


def _check(weights: list["QuantizedWeight"]) -> None:
    if not weights:
        raise ValueError("weights must have at least one weight, but is empty")
    first = weights[0]
    for i, weight in enumerate(weights):
        for (trait, own), expected in zip(_traits(weight).items(), _traits(first).values(), strict=True):
            if own != expected:
                raise ValueError(
                    f"weights[{i}] must have the {trait} of weights[0], {expected}, but got {own}; "
                    "quantize them alike, or multiply by each in turn"
                )
        tables: Any = weight.table, first.table
        if not any(isinstance(x, jax.core.Tracer | None) for x in tables) and not np.array_equal(*tables):
            raise ValueError(
                f"weights[{i}] must have the table of weights[0], but has another; multiply by each in turn"
            )
        layout = weight.layout
        if i < len(weights) - 1 and layout.outputs * layout.skew % layout.block_size:
            raise ValueError(
                f"weights[{i}] must end with a whole block, since its blocks straddle outputs, but has "
                f"{layout.inputs} x {layout.outputs} values in blocks of {layout.block_size}; "
                "multiply by each in turn"
            )


@one_program()
def _concatenate(weights: list["QuantizedWeight"]) -> "QuantizedWeight":
    first = weights[0]
    layout = dataclasses.replace(first.layout, outputs=sum(x.layout.outputs for x in weights))

    def joined(arrays: list[Any]) -> Array:
        parts = [x[..., : weight.layout.outputs] for x, weight in zip(arrays, weights, strict=True)]
        padding = jnp.zeros_like(parts[0], shape=(*parts[0].shape[:-1], layout.width - layout.outputs))
        return jnp.concatenate([*parts, padding], -1)

    def scales_of(weight: "QuantizedWeight") -> Array:
        if weight.table is None:
            return weight.scales
        return jnp.where((weight.table == first.table).all(-1)[..., None, None], weight.scales, np.nan)

    return dataclasses.replace(
        first,
        codes=joined([x.codes for x in weights]),
        scales=joined([scales_of(x) for x in weights]),
        offsets=None if first.offsets is None else joined([x.offsets for x in weights]),
        layout=layout,
    )


def concatenate(weights: list["QuantizedWeight"]) -> "QuantizedWeight":
    _check(weights)
    return sharded_like(weights[0].codes, _concatenate, weights)
