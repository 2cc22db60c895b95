"""The quantized product as a JAX primitive. It is linear in x and the bias, and its own transpose."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fmha._backends import register_backends
from jax_fmha._quantized import cuda, portable
from jax_fmha._quantized.decode import decode
from jax_fmha._quantized.operands import Operands, Options

product_p = Primitive("jax_fmha_quantized_product")


def product(operands: Operands, options: Options) -> Array:
    options = dataclasses.replace(options, present=tuple(x is not None for x in operands))
    return product_p.bind(*(x for x in operands if x is not None), options=options)


@product_p.def_abstract_eval
def _result_aval(*avals: ShapedArray, options: Options) -> ShapedArray:
    operands = options.named(avals)
    x = operands.x
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[: x.ndim - 1]))
    return x.update(
        shape=(operands.batches, *x.shape[1:-1], options.results), sharding=sharding, weak_type=False
    )


def _lower(backend: Callable[[Operands, Options], Array], *arrays: Array, options: Options) -> Array:
    operands = options.named(arrays)
    x = operands.x
    y = backend(operands._replace(x=x.reshape(x.shape[0], operands.tokens, x.shape[-1])), options)
    return y.reshape(operands.batches, *x.shape[1:-1], options.results)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, options: Options) -> tuple[Array, int]:
    x, *others = arrays
    if all(axis is None for axis in axes[1:]):  # More tokens for the same weights.
        return product_p.bind(jnp.moveaxis(x, axes[0], 1), *others, options=options), 1

    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    leading = [batching.bdim_at_front(array, axis, 1) for array, axis in zip(arrays, axes, strict=True)]
    batches = next((array.shape[1] for array in leading if array.shape[1] != 1), 1)

    def merged(array: Array) -> Array:
        rest = array.shape[2:]
        if array.shape[:2] == (1, 1):
            return array.reshape(1, *rest)
        return jnp.broadcast_to(array, (size, batches, *rest)).reshape(size * batches, *rest)

    y = product_p.bind(*map(merged, leading), options=options)
    return y.reshape(size, batches, *y.shape[1:]), 0


def _tangent_through_weight(operands: Operands, tangents: Operands, options: Options) -> Array:
    """For those who train scales or tables. It has no kernel, and goes through a decoded weight."""

    def multiply(scales: Array, offsets: Array | None, table: Array | None) -> Array:
        weight = decode(operands.codes, scales, offsets, table, options.layout)[..., : options.layout.outputs]
        x = operands.x.astype(jnp.float32).reshape(operands.x.shape[0], operands.tokens, operands.x.shape[-1])
        y = jnp.matmul(x, weight.mT if options.transposed else weight, precision=options.precision)
        return y.reshape(y.shape[0], *operands.x.shape[1:-1], options.results).astype(operands.x.dtype)

    given = tuple(None if tangent is None else ad.instantiate_zeros(tangent) for tangent in tangents[2:5])
    return jax.jvp(multiply, operands[2:5], given)[1]


def _jvp(arrays: Sequence[Array], d_arrays: Sequence[Any], *, options: Options) -> tuple[Array, Any]:
    operands, tangents = options.named(arrays), options.named(d_arrays)
    d_x, _, d_scales, d_offsets, d_table, d_bias = (None if isinstance(t, ad.Zero) else t for t in tangents)
    y, terms = product_p.bind(*arrays, options=options), []
    if d_x is not None or d_bias is not None:
        terms.append(product(operands._replace(x=ad.instantiate_zeros(tangents.x), bias=d_bias), options))
    if any(tangent is not None for tangent in (d_scales, d_offsets, d_table)):
        terms.append(_tangent_through_weight(operands, tangents, options))
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, jnp.broadcast_to(functools.reduce(jnp.add, terms), y.shape)


def _summed_for(operand: Any, cotangent: Array, axes: Sequence[int] = ()) -> Array:
    """Sums over `axes`, and over the batches that shared the operand."""
    aval = operand.aval
    axes = (*axes, 0) if aval.shape[0] != cotangent.shape[0] else axes
    return (
        cotangent.sum(axes, dtype=jnp.float32).astype(aval.dtype).reshape(aval.shape)
        if axes
        else cotangent.astype(aval.dtype)
    )


def _transpose(d_y: Any, *arrays: Any, options: Options) -> list[Array | None]:
    operands, d_y = options.named(arrays), ad.instantiate_zeros(d_y)
    cotangents: list[Array | None] = [None] * len(arrays)
    if ad.is_undefined_primal(operands.x):
        reverse = dataclasses.replace(options, transposed=not options.transposed)
        cotangents[0] = _summed_for(operands.x, product(operands._replace(x=d_y, bias=None), reverse))
    if ad.is_undefined_primal(operands.bias):
        cotangents[-1] = _summed_for(operands.bias, d_y, range(1, d_y.ndim - 1))
    return cotangents


register_backends(
    product_p, *(functools.partial(_lower, backend) for backend in (portable.product, cuda.product))
)
batching.primitive_batchers[product_p] = _batch
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
