"""Attention as three JAX primitives.

The forward primitive's JVP binds a tangent primitive, which is linear and transposes to the backward one.
So `grad` runs the backward kernel and forward mode still works, which `custom_vjp` would forbid.

The parameters `given` and `wanted` name a call's operands and results, as in operands.py. What is absent,
zero or unwanted is left out. The tangent and backward primitives are linear in the operands named `d_*`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from jax_fmha._attention import passes
from jax_fmha._attention.autodiff import cancellation, plain_call, row_terms
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import Names, result_types, summing_like
from jax_fmha._attention.options import Options
from jax_fmha._attention.parallel import explicit, ring
from jax_fmha._attention.parallel.batching import batch
from jax_fmha._attention.passes import Pass
from jax_fmha._core.backends import register_backends
from jax_fmha._core.sharding import Named, summed_to, varying_alike

CHECKPOINT_NAME = "jax_fmha_attention"
"""The name of attention's saved results, for a policy of your own such as `save_only_these_names`."""

checkpoint_policy = jax.checkpoint_policies.save_only_these_names(CHECKPOINT_NAME)
"""A `policy` for `jax.checkpoint` that saves attention's results, so its forward kernel runs only once."""


def _bind(primitive: Primitive, given: Mapping[str, Any], wanted: Iterable[str], options: Options) -> Named:
    wanted = tuple(wanted)
    results = primitive.bind(*given.values(), given=tuple(given), wanted=wanted, options=options)
    return dict(zip(wanted, results, strict=True))


def _lower(
    compute: Pass, uses_kernels: bool, *operands: Array, given: Names, wanted: Names, options: Options
) -> list[Array]:
    def local(arrays: Named) -> Named:
        found = compute(uses_kernels, arrays, wanted, options)
        return {
            name: found[name].astype(x.dtype) for name, x in result_types(arrays, wanted, options).items()
        }

    arrays = options.layout.unpacked(dict(zip(given, operands, strict=True)))
    results = explicit.on_each_shard(local, arrays, wanted, options)
    return [varying_alike(options.layout.swapped(name, results[name]), operands) for name in wanted]


def _result_avals(*operands: ShapedArray, given: Names, wanted: Names, options: Options) -> list[ShapedArray]:
    avals = options.layout.unpacked_avals(dict(zip(given, operands, strict=True)))
    placement, types = explicit.placement_of(avals, wanted), result_types(avals, wanted, options)
    return [
        options.layout.swapped_aval(name, placement.aval(name, types[name], avals["query"]))
        for name in wanted
    ]


def _define(name: str, compute: Pass) -> Primitive:
    primitive = Primitive(f"jax_fmha_attention_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_avals)
    batching.primitive_batchers[primitive] = functools.partial(batch, primitive)
    register_backends(primitive, functools.partial(_lower, compute))
    return primitive


forward_p = _define("forward", functools.partial(ring.over_all_keys, passes.forward))
tangent_p = _define("tangent", cancellation.tangent)
backward_p = _define("backward", cancellation.backward)


def attend(arrays: Named, options: Options, with_max_score: bool) -> Named:
    """The output and the LSE, and perhaps each row's `max_score`."""
    merged = [] if options.ring_axis is None else ["lse_lo"]
    return _bind(forward_p, arrays, ["output", "lse", *merged, *["max_score"] * with_max_score], options)


def _nonzero(names: Iterable[Any], derivatives: Sequence[Any]) -> dict[Any, Array]:
    return {name: x for name, x in zip(names, derivatives, strict=True) if not isinstance(x, ad.Zero)}


def _jvp_of(function: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, for tangents that may be symbolic zeros."""
    moving = _nonzero(range(len(primals)), tangents)

    def of_moving(moved: dict[int, Array]) -> Any:
        return function(*(moved.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, given: Names, wanted: Names, options: Options
) -> tuple[Sequence[Array], Sequence[Any]]:
    # The backward pass takes its weights from its own scores and this LSE, so both must be rounded alike.
    arrays, options = dict(zip(given, primals, strict=True)), dataclasses.replace(options, eight_bit=False)
    if not plain_call.is_plain(arrays, options):

        def as_plain_call(*operands: Array) -> list[Array]:
            found = plain_call.run(
                lambda plain, its_options: _bind(forward_p, plain, wanted, its_options),
                dict(zip(given, operands, strict=True)),
                options,
            )
            return list(found.values())

        return _jvp_of(as_plain_call, primals, tangents)

    # A row with one key then gives that key's value exactly, and its score's gradient cancels to zero.
    unscaled = ["unscaled_output"] if options.dropout_rate else []
    needed = dict.fromkeys((*wanted, "lse_lo", *unscaled))
    results = {
        name: checkpoint_name(x, CHECKPOINT_NAME)
        for name, x in _bind(forward_p, arrays, needed, options).items()
    }
    arrays |= {name: x for name, x in results.items() if name != "max_score"}
    moving = _nonzero((f"d_{name}" for name in given), tangents)
    for name in set(TABLES) - dict(options.mods.tangents).keys():
        moving.pop(f"d_{name}", None)
    terms, moving = row_terms.split_off(options.layout.unpacked(arrays), moving, options)
    terms = [(options.layout.swapped("output", d_output), d_lse) for d_output, d_lse in terms]
    if moving:
        arrays["output"] = arrays.pop("unscaled_output", arrays["output"])
        d_output, d_lse = _bind(tangent_p, arrays | moving, ("d_output", "d_lse"), options).values()
        terms.append((d_output, d_lse))
    totals = (functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True))
    found = dict(zip(("output", "lse"), totals, strict=False))
    if found and "unscaled_output" in wanted:
        found["unscaled_output"] = found["output"] * (1 - options.dropout_rate)
    # The tangent of lse is that of the exact LSE, which leaves none for lse_lo.
    return [results[name] for name in wanted], [
        found.get(name, ad.Zero(jax.typeof(results[name]).to_tangent_aval())) for name in wanted
    ]


def _linear_jvp(
    primitive: Primitive, compute: Pass, operands: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Second derivatives have no kernel: JAX derives them from the portable path."""
    _, tangents_out = _jvp_of(functools.partial(_lower, compute, False, **params), operands, tangents)
    return primitive.bind(*operands, **params), tangents_out


def _transpose(
    other: Primitive, cotangents: Sequence[Any], *operands: Any, given: Names, wanted: Names, options: Options
) -> list[Array | None]:
    arrays = dict(zip(given, operands, strict=True))
    primals = {name: x for name, x in arrays.items() if not name.startswith("d_")}
    unknown = {name: x.aval for name, x in arrays.items() if ad.is_undefined_primal(x)}
    moving = _nonzero(wanted, cotangents)
    results = _bind(other, primals | moving, unknown, summing_like(options, unknown)) if moving else {}
    return [summed_to(results[name], unknown[name]) if name in results else None for name in given]


def _drop_unused_gradients(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot remove one result of a kernel, and the gradients of a bias and of tables are costly."""
    equation: JaxprEqn = rest[-1]  # From jax 0.12.2 on, another argument comes before it.
    if not any(used):
        return [False] * len(equation.invars), None
    params = {**equation.params, "wanted": tuple(itertools.compress(equation.params["wanted"], used))}
    results = list(itertools.compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=results, params=params)


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, cancellation.tangent)
ad.primitive_jvps[backward_p] = functools.partial(_linear_jvp, backward_p, cancellation.backward)
ad.primitive_transposes[tangent_p] = functools.partial(_transpose, backward_p)
ad.primitive_transposes[backward_p] = functools.partial(_transpose, tangent_p)
partial_eval.dce_rules[backward_p] = _drop_unused_gradients
