"""Rearranges bitsandbytes' layout, whose blocks run over the flattened `[out, in]` weight, into ours."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._core.eager import one_program
from jax_fmha._quantized import checks
from jax_fmha._quantized.layout import Layout, pack, unpack


def layout_of(inputs: int, outputs: int, bits: int, block_size: int) -> Layout:
    if inputs == 0 or block_size % inputs == 0 or block_size >= inputs * outputs:
        return Layout.blocked(inputs, outputs, bits, None)
    return Layout(inputs, outputs, bits, block_size, skew=inputs % block_size)


def _padded(x: Array, layout: Layout) -> Array:
    return jnp.pad(x, ((0, 0), (0, layout.width - layout.outputs)))


@one_program("layout")
def _codes(codes: Array, layout: Layout) -> Array:
    flat = unpack(codes.reshape(codes.size, 1), layout.bits, layout.inputs * layout.outputs)
    return _padded(pack(flat.reshape(layout.outputs, layout.inputs).T, layout.bits), layout)


@one_program("layout")
def _scales(scales: Array, ends: Array, layout: Layout) -> Array:
    blocks = jnp.arange(layout.blocks, dtype=np.int32)[:, None] + ends[:1]
    # Zeros after an output's last block: the kernels decode there, and the next output's scale may be NaN.
    scales = jnp.where(blocks <= ends[1:], scales.ravel().astype(np.float32).at[blocks].get(mode="clip"), 0)
    return _padded(scales, layout)


def rearrange_scales(scales: Any, layout: Layout, block_size: int) -> Array:
    # Each output's first block and its last. On the host, since a flat index can exceed 32 bits.
    starts = np.arange(layout.outputs, dtype=np.int64) * layout.inputs
    ends = (starts + np.array([[0], [layout.inputs - 1]])) // block_size
    return _scales(scales, ends.astype(np.int32), layout)


def rearrange(
    codes: Any,
    scales: Any,
    bits: int,
    shape: Any,
    block_size: Any,
    names: tuple[str, str] = ("codes", "scales"),
) -> tuple[Array, Array, Layout]:
    """The stored codes and scales, and their layout. Errors call the two arrays by `names`."""
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (out, in), but got {shape!r}")
    outputs, inputs = (checks.integer("each size in shape", size, least=0) for size in shape)
    block_size = checks.integer("block_size", block_size, least=1)
    layout = layout_of(inputs, outputs, bits, block_size)

    codes, scales = checks.array(names[0], codes), checks.float_array(names[1], scales)
    if codes.dtype != np.uint8:
        raise TypeError(
            f"{names[0]} must be uint8, but got {codes.dtype}; reinterpret its bytes with .view(np.uint8)"
        )
    if codes.size != (size := -(-inputs * outputs * bits // 8)):
        raise ValueError(
            f"{names[0]} must have {size} bytes for shape {(outputs, inputs)} at {bits} bits, but got "
            f"{codes.size}; check the shape, and the size of the table"
        )
    if scales.size != (size := -(-inputs * outputs // block_size)):
        raise ValueError(
            f"{names[1]} must have {size} values for shape {(outputs, inputs)} in blocks of {block_size}, "
            f"but got {scales.size}; check the block size"
        )
    return _codes(codes, layout), rearrange_scales(scales, layout, block_size), layout
