"""A weight's input order, applied in plain JAX around a matmul that takes the inputs in the stored order."""

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized.matmul import groups
from jax_fmha._quantized.matmul.operands import Matmul, Operands, Options


def _inverse(order: Array) -> Array:
    places = lax.broadcasted_iota(order.dtype, order.shape, order.ndim - 1)
    return jnp.put_along_axis(jnp.zeros_like(order), order, places, -1, inplace=False)


def around(multiply: Matmul, operands: Operands, options: Options) -> Array:
    def gathered(x: Array, order: Array, sizes: Array | None) -> Array:
        order = _inverse(order) if options.transposed else order
        if sizes is None:
            order = jnp.expand_dims(order, range(order.ndim - 1, x.ndim - 1))
        else:
            order = groups.for_each_row(order, sizes, operands.m)
        return jnp.take_along_axis(x, order, -1, mode="promise_in_bounds", wrap_negative_indices=False)

    def reordered(x: Array) -> Array:
        return sharded_like(x, gathered, x, operands.input_order, operands.group_sizes)

    stored = operands._replace(input_order=None)
    if options.transposed:
        return reordered(multiply(stored, options))
    return multiply(stored._replace(x=reordered(operands.x)), options)
