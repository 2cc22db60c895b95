"""Reads a quantized GGUF tensor as a weight."""

import numpy as np

from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.gguf.blocks import BlockType
from jax_fmha._quantized.io.repack import Arrays
from jax_fmha._quantized.io.tensor import Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

_TOLERANCE = 2**-9  # Of the weight's largest value.


def _peak(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None = None) -> float:
    """The largest value of the block with the largest scale, which rounding also changes most."""
    block, output = np.unravel_index(np.argmax(np.abs(scales)), scales.shape)
    levels = codes[:, output].reshape(len(scales), -1)[block].astype(np.float32)
    scale = scales[block, output]
    return np.abs(
        (levels - 128) * scale if offsets is None else levels * scale + offsets[block, output]
    ).max()


def _round(arrays: Arrays) -> float:
    """Rounds the scales and offsets to float16. No value changes by more than the result."""
    top = int(arrays["codes"].max()) if "offsets" in arrays else 32  # Q6_K's levels are -32 to 31.
    error = 0.0
    for field, factor in (("scales", top), ("offsets", 1)):
        if (exact := arrays.get(field)) is not None:
            arrays[field] = exact.astype(np.float16)
            error += factor * np.abs(arrays[field] - exact).max()
    return error


def _arrays(tensor: Tensor, layout: Layout, kind: BlockType, rounds: bool) -> Arrays | None:
    """None if rounding costs too much."""
    *stack, _, blocks, block_bytes = tensor.shape
    peaks, errors = [0.0], [0.0]

    @np.errstate(over="ignore", invalid="ignore")
    def convert(columns: np.ndarray) -> Arrays:
        parts = (x.reshape(-1, x.shape[-1]) for x in kind.unpack(columns.reshape(blocks, block_bytes, -1)))
        arrays = dict(zip(("codes", "scales", "offsets"), parts, strict=False))
        if rounds:
            peaks.append(_peak(**arrays))
            errors.append(_round(arrays))
        return arrays | ({"codes": repack.packed(arrays["codes"])} if kind.bits == 4 else {})

    arrays = repack.by_outputs(tensor, tuple(stack), layout, convert)
    return arrays if np.max(errors) <= _TOLERANCE * np.max(peaks) else None


def read_weight(tensor: Tensor, layout: Layout, kind: BlockType) -> QuantizedWeight:
    """From bytes `[..., out, blocks, bytes of a block]`."""
    arrays = _arrays(tensor, layout, kind, kind.two_levels) or _arrays(tensor, layout, kind, rounds=False)
    assert arrays
    if kind.table:
        arrays["table"] = np.tile(np.array(kind.table, np.float32), (*tensor.shape[:-3], 1))
    return repack.on_device(layout, kind.format, arrays)
