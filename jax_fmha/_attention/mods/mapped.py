"""Vectorizes a program over a block of scores in plain JAX, for the XLA implementation.

All `arguments` have the same rank. Tables are flattened, with leading dims that broadcast against them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.mods.ordered_take import take
from jax_fmha._attention.mods.program import Program, Step, run_step
from jax_fmha._core.sharding import Named, varying_alike

_INDEXING = "dynamic_slice", "gather", "slice", "squeeze", "reshape", "transpose"
_MULTIPLICATIVE = "mul", "div", "dot_general"


def _run_clamped(step: Step, operands: list[Any]) -> Sequence[Array]:
    """Clamps explicitly: a vmapped gather clamps out-of-bounds indices, but its transpose would drop them."""
    params = dict(step.params)
    if step.name == "gather" and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        step = dataclasses.replace(
            step, params=tuple((params | {"mode": lax.GatherScatterMode.CLIP}).items())
        )
    if step.name == "dynamic_slice":
        starts = (jnp.asarray(x, jnp.int32) if x.dtype.itemsize < 4 else x for x in operands[1:])
        sizes = zip(starts, operands[0].shape, params["slice_sizes"], strict=True)
        operands = [operands[0], *(jnp.clip(start, 0, size - taken) for start, size, taken in sizes)]
    return run_step(step, operands)


def _mapped(
    function: Callable[[Named], Array], program: Program, arguments: Named, tables: Named, **more: Array
) -> Array:
    arguments = {name: arguments[name] for name in program.reads(arguments)} | more
    tables = {name: tables[name] for name in program.reads(tables)}

    def one(*operands: Array) -> Array:
        named = dict(zip((*arguments, *tables), operands, strict=True))
        return jnp.asarray(
            function(named | {name: named[name].reshape(program.types[name].shape) for name in tables})
        )

    if not arguments and not tables:
        return one()
    signature = ",".join(["()"] * len(arguments) + [f"({name})" for name in tables]) + "->()"
    return jnp.vectorize(one, signature=signature)(*arguments.values(), *tables.values())


def values(program: Program, arguments: Named, tables: Named) -> Array:
    """The result has the broadcast shape of only those inputs that the program reads."""
    return _mapped(lambda inputs: program.run(inputs, _run_clamped), program, arguments, tables)


class _Offsets(NamedTuple):
    """A deferred gather from a table's tangent. Offsets count from 1, since `mode="fill"` gives 0."""

    of: Array


class _Linear(NamedTuple):
    """A value that is linear in that tangent."""

    value: Array


def _guarded_multiply(step: Step, operands: list[Array], linear: int) -> Array:
    """At a masked score or in a branch not taken, the transpose multiplies a zero cotangent by a derivative
    that may be infinite. This gives zero there instead of NaN."""

    def plain(*operands: Array) -> Array:
        return run_step(step, list(operands))[0]

    def pull_back(operands: Sequence[Array], cotangent: Array) -> tuple[Array | None, ...]:
        found = jax.vjp(plain, *operands)[1](cotangent)[linear]
        found = jnp.where(jnp.isfinite(found) | (cotangent != 0).any(), found, 0)
        return tuple(found if i == linear else None for i in range(len(operands)))

    guarded = jax.custom_vjp(plain)
    guarded.defvjp(lambda *operands: (plain(*operands), operands), pull_back)
    return guarded(*varying_alike(list(map(jnp.asarray, operands))))


def table_gradient(
    tangent: Program,
    table: str,
    arguments: Named,
    tables: Named,
    shape: Sequence[int],
    d_scores: Array,
    in_order: bool,
) -> Array:
    """Transposes a table's tangent program, in `d_scores`' dtype. `shape` is 1 on summed batch dims."""
    own, (*batch, size) = tangent.types[f"d_{table}"], shape
    firsts = (jnp.arange(math.prod(batch), dtype=jnp.int32) * size).reshape(batch)

    def one(d_tables: Array, inputs: Named) -> Array:
        def plain(x: Any) -> Any:
            if isinstance(x, _Offsets):
                return jnp.where(
                    x.of > 0, take(d_tables, inputs["first"] + jnp.maximum(x.of - 1, 0), in_order), 0
                ).astype(own.dtype)
            return x.value if isinstance(x, _Linear) else x

        def run(step: Step, operands: list[Any]) -> Sequence[Any]:
            linear = [i for i, x in enumerate(operands) if isinstance(x, _Offsets | _Linear)]
            if not linear:
                return _run_clamped(step, operands)
            if step.name in _INDEXING and isinstance(operands[0], _Offsets):
                return list(map(_Offsets, _run_clamped(step, [operands[0].of, *operands[1:]])))
            if step.name in _MULTIPLICATIVE:
                return [_Linear(_guarded_multiply(step, list(map(plain, operands)), *linear))]
            return list(map(_Linear, _run_clamped(step, list(map(plain, operands)))))

        offsets = _Offsets(jnp.arange(size, dtype=jnp.int32).reshape(own.shape) + 1)
        return plain(tangent.run(inputs | {f"d_{table}": offsets}, run))

    def score_tangents(d_tables: Array) -> Array:
        found = _mapped(lambda inputs: one(d_tables, inputs), tangent, arguments, tables, first=firsts)
        return varying_alike(jnp.broadcast_to(found, d_scores.shape), d_scores)

    zeros = jnp.zeros_like(d_scores, shape=math.prod(shape))
    return jax.vjp(score_tangents, zeros)[1](d_scores)[0].reshape(shape)
