"""Dequantization in plain JAX."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized import checks
from jax_fmha._quantized.formats.named import format_of
from jax_fmha._quantized.layout import Layout, unpack
from jax_fmha._quantized.weight import QuantizedWeight, Stored, checked_weight, stored_of


def _with_rank(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, range(rank - x.ndim))


def _look_up(values: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(values, indices, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def for_each_input(per_block: Array, layout: Layout, first_output: int | Array = 0) -> Array:
    """Spreads scales or offsets `[..., blocks, columns]` to float32 `[..., in, columns]`."""
    per_block = per_block.astype(np.float32)
    *stack, blocks, columns = per_block.shape
    size = layout.block_size
    if not layout.skew:
        spread = jnp.broadcast_to(per_block[..., None, :], (*stack, blocks, size, columns))
        return spread.reshape(*stack, blocks * size, columns)[..., : layout.inputs, :]
    outputs = jnp.asarray(first_output, np.int32) + jnp.arange(columns, dtype=np.int32)
    shifts = outputs % size * layout.skew % size
    rows = (jnp.arange(layout.inputs, dtype=np.int32)[:, None] + shifts[None, :]) // size
    return _look_up(per_block, _with_rank(rows, per_block.ndim), axis=-2)


def as_floats(bits: Array, floats: np.ndarray | None) -> Array:
    """The values of small floats, if that is what the array holds."""
    if floats is None:
        return bits
    # As ints, since JAX may keep the table for a backward pass, where `jax.debug_nans` would see its NaN.
    table = _with_rank(jnp.asarray(floats.view(np.int32)), bits.ndim)
    return _look_up(table, bits.astype(np.int32), axis=-1).view(np.float32)


def decode(stored: Stored, format_name: str, layout: Layout, first_output: int | Array = 0) -> Array:
    """float32 `[..., in, columns]` from the columns of the stored arrays that start at `first_output`.

    The arrays have equally many leading dims, which broadcast. XLA fuses all of this into one pass.
    """
    format = format_of(format_name, layout.bits)
    spread = functools.partial(for_each_input, layout=layout, first_output=first_output)
    codes = unpack(jnp.asarray(stored.codes), layout.bits, layout.inputs)
    if stored.table is not None:
        values = _look_up(stored.table[..., None, :], codes.astype(np.int32), axis=-1)
    else:
        values = as_floats(codes, format.floats).astype(np.float32)
    if format.takes_zero_points:
        values -= 2 ** (layout.bits - 1) if stored.zero_points is None else spread(stored.zero_points)
    values *= spread(as_floats(stored.scales, format.scale_floats))
    if stored.output_scales is not None:
        values *= stored.output_scales
    if stored.offsets is not None:
        values += spread(stored.offsets)
    return values


@one_program("dtype")
def _dequantize(weight: QuantizedWeight, dtype: np.dtype) -> Array:
    values = decode(stored_of(weight), weight.format, weight.layout)[..., : weight.layout.outputs]
    if weight.input_order is not None:
        values = _look_up(values, jnp.argsort(weight.input_order)[..., None], axis=-2)
    return values.astype(dtype)


def dequantize(weight: QuantizedWeight, dtype: DTypeLike | None = None) -> Array:
    """Decodes a quantized weight to an array.

    Args:
        weight: a quantized weight, or a stack of them.
        dtype: any float dtype; by default that of the weight that was quantized.

    Returns:
        `[..., in, out]`, computed in float32 and rounded once to `dtype`.
    """
    weight = checked_weight("weight", weight)
    dtype = checks.float_dtype("dtype", weight.dtype if dtype is None else dtype)
    return sharded_like(weight.codes, functools.partial(_dequantize, dtype=dtype), weight)
