"""Attention as three JAX primitives.

The forward primitive's JVP binds a tangent primitive, which is linear and transposes to the backward one.
So `grad` runs the backward kernel and forward mode still works, which `custom_vjp` would forbid.

The parameters `given` and `wanted` name a call's operands and results, as in passes.py. What is absent, zero
or not asked for is left out. The tangent and backward primitives are linear in the operands named `d_*`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from jax_fmha._attention import cuda, passes, portable, sinks
from jax_fmha._attention.extras import Extras
from jax_fmha._attention.options import Options
from jax_fmha._attention.passes import Named, Names
from jax_fmha._backends import register_backends

Pass = Callable[[ModuleType, Named, Names, Options], Named]


def _bind(primitive: Primitive, arrays: Mapping[str, Any], wanted: Iterable[str], options: Options) -> Named:
    given = {name: x for name, x in arrays.items() if x is not None}
    wanted = tuple(wanted)
    results = primitive.bind(*given.values(), given=tuple(given), wanted=wanted, options=options)
    return dict(zip(wanted, results, strict=True))


def lower(
    compute: Pass, backend: ModuleType, *operands: Array, given: Names, wanted: Names, options: Options
) -> list[Array]:
    results = compute(backend, dict(zip(given, operands, strict=True)), wanted, options)
    return [results[name] for name in wanted]


def _result_avals(*operands: ShapedArray, given: Names, wanted: Names, options: Options) -> list[ShapedArray]:
    avals = dict(zip(given, operands, strict=True))
    query, rows = avals["query"], avals["query"].shape[:-1]
    row_sharding = query.sharding.update(spec=jax.P(*query.sharding.spec[: len(rows)]))
    avals["output"] = query.update(shape=(*rows, avals["value"].shape[-1]))
    avals["residual"] = avals["remainder"] = query.update(
        shape=rows, dtype=jnp.dtype(jnp.float32), sharding=row_sharding
    )
    return [avals[name.removeprefix("d_")].update(weak_type=False) for name in wanted]


def _batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int]]:
    """An extra that the examples share gets a dim of size 1, unless it or its derivative is per example:
    those two always have one shape."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = [name for name, axis in zip(params["given"], axes, strict=True) if axis is not None]
    shared = set(Extras._fields) - {name.removeprefix("d_") for name in (*mapped, *params["wanted"])}
    leading = (
        batching.bdim_at_front(x, axis, 1 if name.removeprefix("d_") in shared else size)
        for name, x, axis in zip(params["given"], operands, axes, strict=True)
    )
    results = primitive.bind(*leading, **params)
    return results, [0] * len(results)


def _define(compute: Pass) -> Primitive:
    primitive = Primitive(f"jax_fmha_attention_{compute.__name__}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_avals)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    register_backends(
        primitive, *(functools.partial(lower, compute, backend) for backend in (portable, cuda))
    )
    return primitive


forward_p, tangent_p, backward_p = map(_define, (passes.forward, passes.tangent, passes.backward))


def attend(query: Array, key: Array, value: Array, extras: Extras, options: Options) -> tuple[Array, Array]:
    """The output and the residual."""
    wanted = ["output", "residual", *([] if extras.bias is None else ["remainder"])]
    results = _bind(
        forward_p, {"query": query, "key": key, "value": value, **extras._asdict()}, wanted, options
    )
    return results["output"], results["residual"]


def _nonzero(names: Iterable[Any], derivatives: Sequence[Any]) -> dict[Any, Array]:
    return {name: x for name, x in zip(names, derivatives, strict=True) if not isinstance(x, ad.Zero)}


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, given: Names, wanted: Names, options: Options
) -> tuple[Sequence[Array], Sequence[Any]]:
    results = forward_p.bind(*primals, given=given, wanted=wanted, options=options)
    arrays = dict(zip((*given, *wanted), (*primals, *results), strict=True))
    moving = _nonzero((f"d_{name}" for name in given), tangents)
    terms: list[Iterable[Array]] = []
    if (d_sinks := moving.pop("d_sinks", None)) is not None:
        terms.append(sinks.tangent(passes.saved_of(arrays), d_sinks))
    if moving:
        terms.append(_bind(tangent_p, arrays | moving, ("d_output", "d_residual"), options).values())
    totals = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    # The residual's tangent is that of the true log-sum-exp, which leaves none for the remainder.
    return results, [*totals, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(totals) :])]


def _linear_jvp(
    primitive: Primitive, compute: Pass, operands: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Second derivatives have no kernel: JAX derives them from the portable path."""
    moving = _nonzero(range(len(operands)), tangents)

    def in_plain_jax(moved: dict[int, Array]) -> list[Array]:
        return lower(compute, portable, *(moved.get(i, x) for i, x in enumerate(operands)), **params)

    _, tangents_out = jax.jvp(in_plain_jax, ({i: operands[i] for i in moving},), (moving,))
    return primitive.bind(*operands, **params), tangents_out


def _transpose(
    other: Primitive, cotangents: Sequence[Any], *operands: Any, given: Names, wanted: Names, options: Options
) -> list[Array | None]:
    arrays = dict(zip(given, operands, strict=True))
    primals = {name: x for name, x in arrays.items() if not name.startswith("d_")}
    unknown = [name for name, x in arrays.items() if ad.is_undefined_primal(x)]
    moving = _nonzero(wanted, cotangents)
    results = _bind(other, primals | moving, unknown, options) if moving else {}
    return [results.get(name) for name in given]


def _drop_unused_gradients(used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot remove one result of a kernel, and the bias's gradient is costly."""
    if not any(used):
        return [False] * len(equation.invars), None
    params = {**equation.params, "wanted": tuple(itertools.compress(equation.params["wanted"], used))}
    results = list(itertools.compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=results, params=params)


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, passes.tangent)
ad.primitive_jvps[backward_p] = functools.partial(_linear_jvp, backward_p, passes.backward)
ad.primitive_transposes[tangent_p] = functools.partial(_transpose, backward_p)
ad.primitive_transposes[backward_p] = functools.partial(_transpose, tangent_p)
partial_eval.dce_rules[backward_p] = _drop_unused_gradients
