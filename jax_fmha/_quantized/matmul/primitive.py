"""The quantized matmul, ragged or not, as a JAX primitive. It is linear in x and the bias."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fmha._core.backends import register_backends
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import like, sharded_like, summed_to
from jax_fmha._quantized.formats.decode import decode
from jax_fmha._quantized.matmul import cuda, explicit, groups, order, portable
from jax_fmha._quantized.matmul.operands import INPUTS, Matmul, Operands, Options

quantized_matmul_p = Primitive("jax_fmha_quantized_product")


def matmul(operands: Operands, options: Options) -> Array:
    options = dataclasses.replace(options, present=tuple(x is not None for x in operands))
    return quantized_matmul_p.bind(*(x for x in operands if x is not None), options=options)


@quantized_matmul_p.def_abstract_eval
def _result_aval(*avals: ShapedArray, options: Options) -> ShapedArray:
    operands = options.named(avals)
    return explicit.placement_of(operands, options)[0].aval("y", options.result_type(operands), operands.x)


def _sharded(backend: Matmul, operands: Operands, options: Options, takes_order: bool = False) -> Array:
    """Runs a back end on each shard, with M flattened to one dim."""

    def local(operands: Operands, options: Options) -> Array:
        x = operands.x.reshape(*operands.x.shape[: len(operands.batch)], operands.m, operands.x.shape[-1])
        return backend(operands._replace(x=x), options).reshape(options.result_type(operands).shape)

    if operands.input_order is not None and not takes_order:
        return order.around(functools.partial(explicit.on_each_shard, local), operands, options)
    return explicit.on_each_shard(local, operands, options)


def lower(uses_kernels: bool, *arrays: Array, options: Options) -> Array:
    operands = options.named(arrays)
    takes_order = uses_kernels and operands.input_order is not None and cuda.takes_order(operands, options)
    if takes_order:
        placement, _ = explicit.placement_of(jax.tree.map(jax.typeof, operands), options)
        takes_order = placement.shards(INPUTS) == 1
    return _sharded(cuda.matmul if uses_kernels else portable.matmul, operands, options, takes_order)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, options: Options) -> tuple[Array, int]:
    x, codes, *others = arrays
    if all(axis is None for axis in axes[1:]) and not options.named(arrays).is_ragged:  # Only M grows.
        axis = codes.ndim - 2
        return quantized_matmul_p.bind(jnp.moveaxis(x, axes[0], axis), codes, *others, options=options), axis
    leading = (batching.bdim_at_front(array, axis, 1) for array, axis in zip(arrays, axes, strict=True))
    return quantized_matmul_p.bind(*leading, options=options), 0


def _tangent_through_weight(operands: Operands, tangents: dict[str, Array], options: Options) -> Array:
    """For training scales, offsets or tables. It has no kernel, and goes through a decoded weight."""

    def decoded(operands: Operands, options: Options) -> Array:
        if operands.is_ragged:
            return portable.by_groups(decoded, operands, options)
        weight = decode(operands.weight, options.format, options.layout)[..., : options.layout.outputs]
        x, weight = (array.astype(sum_dtype(operands.x.dtype)) for array in (operands.x, weight))
        y = jnp.matmul(x, weight.mT if options.transposed else weight, precision=options.precision)
        return y.astype(operands.x.dtype)

    def on_one_shard(operands: Operands, options: Options) -> Array:
        return sharded_like(operands.x, functools.partial(decoded, options=options), operands)

    def multiply(moving: dict[str, Array]) -> Array:
        return _sharded(on_one_shard, operands._replace(**moving, bias=None), options)

    return jax.jvp(multiply, ({name: getattr(operands, name) for name in tangents},), (tangents,))[1]


def _jvp(arrays: Sequence[Array], d_arrays: Sequence[Any], *, options: Options) -> tuple[Array, Any]:
    operands, tangents = options.named(arrays), options.named(d_arrays)
    moving = {
        name: tangent
        for name, tangent in tangents.present().items()
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    d_x, d_bias = moving.pop("x", None), moving.pop("bias", None)
    y, terms = quantized_matmul_p.bind(*arrays, options=options), []
    options = options.unrounded
    if d_x is not None or d_bias is not None:
        terms.append(matmul(operands._replace(x=ad.instantiate_zeros(tangents.x), bias=d_bias), options))
    if moving:
        terms.append(_tangent_through_weight(operands, moving, options))
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, like(functools.reduce(jnp.add, terms), y)


def _transpose(d_y: Any, *arrays: Any, options: Options) -> list[Array | None]:
    operands, d_y = options.named(arrays), ad.instantiate_zeros(d_y)
    cotangents: list[Array | None] = [None] * len(arrays)
    if ad.is_undefined_primal(operands.x):
        reverse = dataclasses.replace(options.unrounded, transposed=not options.transposed)
        cotangents[0] = summed_to(matmul(operands._replace(x=d_y, bias=None), reverse), operands.x.aval)
    if ad.is_undefined_primal(operands.bias):
        dtype = sum_dtype(d_y.dtype)
        if operands.is_ragged:
            sum_by_group = functools.partial(groups.sum_by_group, dtype=dtype)
            d_bias = sharded_like(d_y, sum_by_group, d_y, operands.group_sizes)
        else:
            d_bias = jnp.sum(d_y, range(operands.codes.ndim - 2, d_y.ndim - 1), dtype)
        cotangents[-1] = summed_to(d_bias, operands.bias.aval)
    return cotangents


register_backends(quantized_matmul_p, lower)
batching.primitive_batchers[quantized_matmul_p] = _batch
ad.primitive_jvps[quantized_matmul_p] = _jvp
ad.primitive_transposes[quantized_matmul_p] = _transpose
