"""Reads a quantized GGUF tensor as a weight."""

import numpy as np

from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.gguf.blocks import BlockType
from jax_fmha._quantized.io.repack import Arrays
from jax_fmha._quantized.io.tensor import Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

_TOLERANCE = 2**-9  # Of the weight's largest value.


class _Rounding:
    """Rounds each slab's scales and offsets to float16, and keeps account of what that costs."""

    def __init__(self) -> None:
        self.error = 0.0  # At least the largest change of a value.
        self.peak = 0.0  # At most the largest value.

    def apply(self, arrays: Arrays) -> None:
        # Codes with offsets count from 0. The others are Q6_K's, which lie within 32 of 128.
        codes, scales, offsets = arrays["codes"], arrays["scales"], arrays.get("offsets")
        levels = codes.reshape(len(scales), -1, codes.shape[-1])
        zero, top = (128, 32) if offsets is None else (0, int(codes.max()))
        # One block is enough for the peak: the one with the largest scale also has the largest error.
        block, output = np.unravel_index(np.argmax(np.abs(scales)), scales.shape)
        values = (levels[block, :, output].astype(np.float32) - zero) * scales[block, output]
        self.peak = max(self.peak, np.abs(values + (0 if offsets is None else offsets[block, output])).max())
        error = 0.0
        for field, factor in (("scales", top), ("offsets", 1)):
            if (exact := arrays.get(field)) is not None:
                arrays[field] = exact.astype(np.float16)
                error += factor * np.abs(arrays[field] - exact).max()
        self.error = np.maximum(self.error, error)  # It keeps a NaN.


def _arrays(tensor: Tensor, layout: Layout, kind: BlockType, rounding: _Rounding | None) -> Arrays:
    *stack, _, blocks, block_bytes = tensor.shape

    def convert(columns: np.ndarray) -> Arrays:
        parts = (x.reshape(-1, x.shape[-1]) for x in kind.unpack(columns.reshape(blocks, block_bytes, -1)))
        arrays = dict(zip(("codes", "scales", "offsets"), parts, strict=False))
        if rounding:
            rounding.apply(arrays)
        return arrays | ({"codes": repack.packed(arrays["codes"])} if kind.bits == 4 else {})

    with np.errstate(over="ignore", invalid="ignore"):
        return repack.by_outputs(tensor, tuple(stack), layout, convert)


def read_weight(tensor: Tensor, layout: Layout, kind: BlockType) -> QuantizedWeight:
    """From bytes `[..., out, blocks, bytes of a block]`."""
    rounding = _Rounding() if kind.two_levels else None
    arrays = _arrays(tensor, layout, kind, rounding)
    if rounding and not rounding.error <= _TOLERANCE * rounding.peak:
        arrays.clear()
        arrays = _arrays(tensor, layout, kind, None)
    if kind.table:
        arrays["table"] = np.tile(np.float32(kind.table), (*tensor.shape[:-3], 1))
    return repack.on_device(layout, kind.format, arrays)
