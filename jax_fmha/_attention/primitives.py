"""Attention as three JAX primitives.

The forward primitive's JVP binds a tangent primitive, which is linear and transposes to the backward one.
So `grad` runs the backward kernel and forward mode still works, which `custom_vjp` would forbid.

Every operand and result has the same leading batch dims. The tangent and backward primitives take the same
five primals (query, key, value, output, residual), and are linear in the operands after them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fmha._attention import cuda, portable
from jax_fmha._attention.options import Options
from jax_fmha._backends import register_backends

PRIMALS = 5

Backend = Callable[..., Sequence[Array]]


def _result_avals(
    query: ShapedArray, key: ShapedArray, value: ShapedArray, *_: ShapedArray, options: Options
) -> list[ShapedArray]:
    rows = query.shape[:-1]
    row_sharding = query.sharding.update(spec=jax.P(*query.sharding.spec[: len(rows)]))
    return [
        query.update(shape=(*rows, value.shape[-1]), weak_type=False),
        query.update(shape=rows, dtype=jnp.dtype(jnp.float32), sharding=row_sharding, weak_type=False),
    ]


def _gradient_avals(*operands: ShapedArray, options: Options) -> list[ShapedArray]:
    return [operand.update(weak_type=False) for operand in operands[:3]]


def _lower(primitive: Primitive, backend: Backend, *operands: Array, options: Options) -> Sequence[Array]:
    if all(operand.size for operand in operands[:3]):
        return backend(*operands, options=options)
    # With no queries or no keys everything is zero, but for the log-sum-exp of nothing.
    avals, _ = primitive.abstract_eval(*map(jax.typeof, operands), options=options)
    fills = (0, -jnp.inf) if primitive is forward_p else (0,) * len(avals)
    return [jnp.full(aval.shape, fill, aval.dtype) for aval, fill in zip(avals, fills, strict=True)]


def _batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[int | None], *, options: Options
) -> tuple[Sequence[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = (batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True))
    results = primitive.bind(*leading, options=options)
    return results, [0] * len(results)


def _define(
    name: str, avals: Callable[..., list[ShapedArray]], plain: Backend, kernels: Backend
) -> Primitive:
    primitive = Primitive(f"jax_fmha_attention_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(avals)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    register_backends(
        primitive, *(functools.partial(_lower, primitive, backend) for backend in (plain, kernels))
    )
    return primitive


forward_p = _define("forward", _result_avals, portable.forward, cuda.forward)
tangent_p = _define("tangent", _result_avals, portable.tangent, portable.tangent)
backward_p = _define("backward", _gradient_avals, portable.backward, cuda.backward)


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, options: Options
) -> tuple[Sequence[Array], Sequence[Array]]:
    results = forward_p.bind(*primals, options=options)
    return results, tangent_p.bind(*primals, *results, *map(ad.instantiate_zeros, tangents), options=options)


def _linear_jvp(
    primitive: Primitive,
    plain: Backend,
    operands: Sequence[Array],
    tangents: Sequence[Any],
    *,
    options: Options,
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Second derivatives have no kernel: JAX derives them from the portable path."""
    _, tangents_out = jax.jvp(
        functools.partial(_lower, primitive, plain, options=options),
        tuple(operands),
        tuple(map(ad.instantiate_zeros, tangents)),
    )
    return primitive.bind(*operands, options=options), list(tangents_out)


def _cotangents_of(operands: Sequence[Any], linear: Sequence[Array]) -> list[Array | None]:
    wanted = zip(operands[PRIMALS:], linear, strict=False)
    return [None] * PRIMALS + [c if ad.is_undefined_primal(operand) else None for operand, c in wanted]


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, options: Options) -> list[Array | None]:
    d_output, d_residual = cotangents
    optional = [] if isinstance(d_residual, ad.Zero) else [d_residual]
    gradients = backward_p.bind(
        *operands[:PRIMALS], ad.instantiate_zeros(d_output), *optional, options=options
    )
    return _cotangents_of(operands, gradients)


def _backward_transpose(cotangents: Sequence[Any], *operands: Any, options: Options) -> list[Array | None]:
    tangents = tangent_p.bind(*operands[:PRIMALS], *map(ad.instantiate_zeros, cotangents), options=options)
    return _cotangents_of(operands, tangents)


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, portable.tangent)
ad.primitive_jvps[backward_p] = functools.partial(_linear_jvp, backward_p, portable.backward)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[backward_p] = _backward_transpose
