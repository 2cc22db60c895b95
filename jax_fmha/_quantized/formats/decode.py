"""Dequantization in plain JAX."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized import checks
from jax_fmha._quantized.layout import Layout, unpack
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight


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


def decode(
    codes: Array,
    scales: Array,
    offsets: Array | None,
    table: Array | None,
    layout: Layout,
    first_output: int | Array = 0,
) -> Array:
    """float32 `[..., in, columns]` from the columns of the stored arrays that start at `first_output`.

    The operands' leading dims broadcast against each other. XLA fuses all of this into one pass.
    """
    rank = max(codes.ndim, scales.ndim, 0 if offsets is None else offsets.ndim)
    rank = rank if table is None else max(rank, table.ndim + 1)
    codes = _with_rank(unpack(jnp.asarray(codes), layout.bits, layout.inputs), rank)
    if table is not None:
        values = _look_up(_with_rank(table[..., None, :], rank), codes.astype(np.int32), axis=-1)
    else:
        values = codes.astype(np.float32) - (2 ** (layout.bits - 1) if offsets is None else 0)
    values *= for_each_input(_with_rank(scales, rank), layout, first_output)
    if offsets is not None:
        values += for_each_input(_with_rank(offsets, rank), layout, first_output)
    return values


@one_program("dtype")
def _dequantize(weight: QuantizedWeight, dtype: np.dtype) -> Array:
    values = decode(weight.codes, weight.scales, weight.offsets, weight.table, weight.layout)
    return values[..., : weight.layout.outputs].astype(dtype)


def dequantize(weight: QuantizedWeight, dtype: DTypeLike | None = None) -> Array:
    """The weight as an array `[..., in, out]`, computed in float32 and rounded once.

    Args:
        weight: a quantized weight, or a stack of them.
        dtype: any float dtype; by default that of the weight that was quantized.
    """
    weight = checked_weight("weight", weight)
    dtype = checks.float_dtype("dtype", weight.dtype if dtype is None else dtype)
    return sharded_like(weight.codes, functools.partial(_dequantize, dtype=dtype), weight)
