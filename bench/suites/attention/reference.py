"""Checks a contender's results against the dense formula, on the slices that it computes.

Each contender has its own dropout mask, so it is held to what is true of any: its results are unbiased, lie
as far from the undropped ones as the rate implies, and use one mask in both passes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bench.suites.attention.cases import Case, Inputs
from bench.suites.attention.dense_formula import dense_results, slices_of
from jax_fmha._measure.arrays import QUICK_COMPILE

RESULT_NAMES = ("output", "d_query", "d_key", "d_value", "d_bias")
# Of the relative error in the 2-norm. Rounding to bfloat16 gives 0.002 to 0.005.
TOLERANCE = 0.015


class Expected(NamedTuple):
    inputs: Inputs
    undropped: Sequence[Array]
    dropout_distances: Sequence[Array] | None  # How far one dropout mask moves each result.


def _dots(a: Array, b: Array) -> Array:
    return (a * b).reshape(len(a), -1).sum(1)


def _distances(result: Array, expected: Array) -> Array:
    """The relative distance in each slice."""
    return jnp.sqrt(_dots(result - expected, result - expected) / _dots(expected, expected))


def _pooled(slices: Sequence[Array]) -> list[Array]:
    """As one slice, for statistics with the least noise."""
    return [x.reshape(1, -1) for x in slices]


def _expected(case: Case, inputs: Inputs, causal: Array) -> tuple[Sequence[Array], Sequence[Array] | None]:
    undropped = dense_results(case, inputs._replace(dropout_rng=None), causal)
    if not case.dropout_rate:
        return undropped, None
    dropped = dense_results(case, inputs, causal)
    return undropped, list(map(_distances, _pooled(dropped), _pooled(undropped)))


def _dropout_errors(result: Array, undropped: Array, distances: Array) -> Array:
    slope = _dots(result, undropped) / _dots(undropped, undropped)
    return jnp.maximum(abs(slope - 1), abs(_distances(result, undropped) - distances))


def _pattern_mismatch(case: Case, inputs: Inputs, output: Array, d_value: Array) -> Array:
    """The output is linear in the value, so `<output, d_output> = <value, d_value>` under one mask."""
    d_output, _, _, value = slices_of(case, (inputs.d_output, inputs.query, inputs.key, inputs.value))
    return _distances((value * d_value).sum((2, 3)), (output * d_output).sum((2, 3)))


def _errors(case: Case, results: Sequence[Array], expected: Expected) -> dict[str, Array]:
    slices = slices_of(case, results)
    if expected.dropout_distances is None:
        errors = map(_distances, slices, expected.undropped)
    else:
        errors = map(
            _dropout_errors, _pooled(slices), _pooled(expected.undropped), expected.dropout_distances
        )
    worst = {
        name: jnp.where(jnp.isfinite(result).all(), error.max(), jnp.inf)
        for name, result, error in zip(RESULT_NAMES, results, errors, strict=False)
    }
    if case.dropout_rate and len(results) > 1:
        worst["pattern"] = _pattern_mismatch(case, expected.inputs, slices[0], slices[3]).max()
    return worst


class Reference:
    """Compiled ahead of time for a case's shapes; it serves the case with and without the causal mask."""

    def __init__(self, case: Case) -> None:
        types = jax.eval_shape(case.inputs)
        lowered = jax.jit(functools.partial(_expected, case)).lower(types, jax.ShapeDtypeStruct((), bool))
        self._expected = lowered.compile(QUICK_COMPILE)
        # The output is like its cotangent, and a gradient like its input.
        forward, training = [types.d_output], [types.d_output, *types.differentiable]
        errors, expected = jax.jit(functools.partial(_errors, case)), Expected(types, *lowered.out_info)
        self._errors = {
            len(results): errors.lower(results, expected).compile(QUICK_COMPILE)
            for results in (forward, training)
        }

    def expected(self, inputs: Inputs, causal: bool) -> Expected:
        return jax.block_until_ready(Expected(inputs, *self._expected(inputs, jnp.bool(causal))))

    def errors(self, results: Sequence[Array], expected: Expected) -> dict[str, float]:
        """Each result's relative error; infinite if any of its values, in any slice, is not finite."""
        errors = self._errors[len(results)](list(results), expected)
        return {name: float(errors[name]) for name in (*RESULT_NAMES, "pattern") if name in errors}
