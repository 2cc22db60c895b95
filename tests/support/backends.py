"""Everything that can compute attention, behind one interface."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._attention import cuda
from jax_fmha._attention.options import Options

RESULT_NAMES = ("output", "residual", "d_query", "d_key", "d_value")
FORCED = ("warp", "ampere", "tf32", "turing", "volta", "fma")


def adapted(case, forced):
    """The case in a dtype that a forced atom takes."""
    changes = {
        "ampere": {"dtype": "float16"} if case.dtype == "float32" else {},
        "tf32": {"dtype": "float32", "precision": "default"},
        "turing": {"dtype": "float16"},
        "volta": {"dtype": "float16"},
        "fma": {"dtype": "float32"} if case.seed // 8 % 3 == 0 else {},
    }
    return dataclasses.replace(case, **changes.get(forced, {}))


def poisoned(ffi_call):
    """`ffi_call`, with results and scratch that hold NaN, or all ones, when the kernel starts."""

    def make_call(target, results):
        def call(*operands, **attributes):
            poison = [jnp.full(r.shape, 255 if r.dtype == jnp.uint8 else jnp.nan, r.dtype) for r in results]
            aliases = {len(operands) + i: i for i in range(len(results))}
            return ffi_call(target, results, input_output_aliases=aliases)(*operands, *poison, **attributes)

        return call

    return make_call


class UnderJax:
    """The public function, with one value of `implementation`."""

    def __init__(self, implementation):
        self.implementation = implementation

    def fit(self, case):
        """The case as this back end can run it, and the back end to run it."""
        return adapted(case, self.implementation.partition(":")[2]), self

    def run(self, case, inputs):
        """Results and gradients, by name."""

        def attend(*operands):
            return jax_fmha.attention(
                *operands,
                scale=case.scale,
                is_causal=case.is_causal,
                reproducible=case.reproducible,
                return_residual=True,
                precision=case.precision,
                implementation=self.implementation,
            )

        def both_passes(query, key, value, d_output, d_residual):
            if case.residual_gradient:
                results, pull_back = jax.vjp(attend, query, key, value)
                return *results, *pull_back((d_output, d_residual))
            output, pull_back, residual = jax.vjp(attend, query, key, value, has_aux=True)
            return output, residual, *pull_back(d_output)

        with mock.patch.object(jax.ffi, "ffi_call", side_effect=poisoned(jax.ffi.ffi_call)) as ffi_call:
            results = jax.jit(both_passes)(*inputs)
        assert ffi_call.call_count == (0 if self.implementation == "xla" else 2)
        return dict(zip(RESULT_NAMES, map(np.asarray, results), strict=True))


class OnStandIn:
    """The warp family on the host. Unless one is named, each case gets its own forced atom."""

    MOST_MULTIPLICATIONS = 1e8

    def __init__(self, standin, forced=None):
        self.standin, self.forced = standin, forced

    def fit(self, case):
        if case.multiplications > self.MOST_MULTIPLICATIONS:
            pytest.skip("too large for the stand-in")
        forced = self.forced or FORCED[case.seed % len(FORCED)]
        return adapted(case, forced), OnStandIn(self.standin, forced)

    def run(self, case, inputs):
        query, key, value, d_output, d_residual = inputs
        options = Options(
            scale=case.head_dim**-0.5 if case.scale is None else case.scale,
            causal=case.is_causal,
            precision=jax.lax.Precision(case.precision),
            reproducible=case.reproducible,
            implementation=f"cuda:{self.forced}",
        )
        cotangents = (d_output, d_residual) if case.residual_gradient else (d_output,)
        with mock.patch.object(jax.ffi, "ffi_call", self.standin.ffi_call):
            results = cuda.forward(query, key, value, options=options)
            gradients = cuda.backward(query, key, value, *results, *cotangents, options=options)
        return dict(zip(RESULT_NAMES, map(np.asarray, (*results, *gradients)), strict=True))
