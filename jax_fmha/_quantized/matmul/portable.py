"""`quantized_matmul` in plain JAX. x is `[*batch, M, K]`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.backends import is_concrete
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._quantized.formats.decode import decode
from jax_fmha._quantized.matmul.operands import Operands, Options

# Up to here, x and y are small beside a decoded weight.
_MAX_M_FOR_SLABS = 256
_SLABS = 16
_MIN_SLAB_WIDTH = 16


def _decoded(operands: Operands, options: Options, first: int | Array, width: int) -> Array:
    """`width` outputs of the weight, in x's dtype."""
    codes, scales, offsets = jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, width, axis=-1),
        (operands.codes, operands.scales, operands.offsets),
    )
    return decode(codes, scales, offsets, operands.table, options.layout, first).astype(operands.x.dtype)


def _multiply(x: Array, weight: Array, options: Options, dtype: jnp.dtype | None) -> Array:
    weight = weight.mT if options.transposed else weight
    return jnp.matmul(x, weight, precision=options.precision, preferred_element_type=dtype)


def with_bias(acc: Array, operands: Operands) -> Array:
    if operands.bias is not None:
        bias = jnp.expand_dims(operands.bias, range(operands.bias.ndim - 1, acc.ndim - 1))
        dtype = sum_dtype(operands.x.dtype)
        acc = acc.astype(dtype) + bias.astype(dtype)
    return acc.astype(operands.x.dtype)


def _rows_in_pairs(weight: Array) -> Array:
    """An identity that makes each of XLA's threads decode two rows, which share a scale or even a byte."""
    return jnp.concatenate([weight[..., ::2, :], weight[..., 1::2, :]], -1).reshape(weight.shape)


def decoded_at_once(operands: Operands, options: Options) -> Array:
    """With a large M, a decoded copy costs little beside XLA's own matmul."""
    # Tied to x, the decoding is neither hoisted nor shared between the forward and backward passes.
    operands = lax.optimization_barrier(operands)
    layout = options.layout
    weight = _decoded(operands, options, 0, layout.outputs)
    if layout.inputs % 2 == 0 and options.auto_axes.devices == 1:  # It would mix the shards of the outputs.
        weight = _rows_in_pairs(weight)
    # Fused into the matmul, the decoding would be repeated for each tile of M.
    weight = lax.optimization_barrier(weight)
    # XLA accumulates in float32 whatever the result's dtype, and asking for that dtype would cost a pass.
    acc_dtype = None if operands.bias is None else sum_dtype(operands.x.dtype)
    return with_bias(_multiply(operands.x, weight, options, acc_dtype), operands)


def _slab_by_slab(operands: Operands, options: Options) -> Array:
    outputs, dtype = options.layout.outputs, sum_dtype(operands.x.dtype)
    width = min(outputs, max(-(-outputs // _SLABS), _MIN_SLAB_WIDTH))

    def add_slab(slab: Array, acc: Array) -> Array:
        first = jnp.minimum(slab * width, outputs - width)  # The last may overlap the one before.
        weight = _decoded(operands, options, first, width)
        if not options.transposed:
            part = jnp.broadcast_to(_multiply(operands.x, weight, options, dtype), (*acc.shape[:-1], width))
            return lax.dynamic_update_slice_in_dim(acc, part, first, axis=-1)
        is_new = (
            lax.broadcasted_iota(first.dtype, (*[1] * (acc.ndim - 1), width), acc.ndim - 1)
            >= slab * width - first
        )
        x = lax.dynamic_slice_in_dim(operands.x, first, width, axis=-1)
        return acc + _multiply(jnp.where(is_new, x, 0), jnp.where(is_new, weight, 0), options, dtype)

    zeros = jnp.zeros_like(operands.x, dtype, options.result_type(operands).shape)
    return with_bias(lax.fori_loop(0, -(-outputs // width), add_slab, zeros), operands)


def matmul(operands: Operands, options: Options) -> Array:
    # To take a slab of a sharded weight, XLA would gather it.
    in_slabs = options.auto_axes.devices == 1 and is_concrete(operands) and operands.m <= _MAX_M_FOR_SLABS
    if in_slabs and operands.x.size and options.n:
        return _slab_by_slab(operands, options)
    return decoded_at_once(operands, options)
