"""Everything that can compute attention, behind one interface."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._attention import cuda, passes, primitives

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


def _is_array(x):
    return all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(x))


def both_passes(case, inputs, options, implementation, transform):
    """The public function's results and gradients, by name. Arrays are arguments of what is transformed."""
    options = case.options() | options
    arrays = {name: x for name, x in options.items() if _is_array(x)}
    fixed = {"reproducible": case.reproducible, "precision": case.precision, "implementation": implementation}

    def run(query, key, value, d_output, d_residual, arrays):
        def attend(moving):
            return jax_fmha.attention(**(options | arrays | moving | fixed), return_residual=True)

        moving = {"query": query, "key": key, "value": value}
        moving |= {name: arrays[name] for name in case.gradients if name in arrays}
        if case.residual_gradient:
            (output, residual), pull_back = jax.vjp(attend, moving)
            (gradients,) = pull_back((d_output, d_residual))
        else:
            output, pull_back, residual = jax.vjp(attend, moving, has_aux=True)
            (gradients,) = pull_back(d_output)
        return {"output": output, "residual": residual} | {f"d_{name}": x for name, x in gradients.items()}

    return jax.tree.map(np.asarray, transform(run)(*inputs, arrays))


class UnderJax:
    """The public function, with one value of `implementation`."""

    def __init__(self, implementation):
        self.implementation = implementation

    def fit(self, case):
        """The case as this back end can run it, and the back end to run it."""
        return adapted(case, self.implementation.partition(":")[2]), self

    def run(self, case, inputs, **options):
        """Results and gradients, by name. `options` are keywords of `attention` that replace the case's."""
        with mock.patch.object(jax.ffi, "ffi_call", side_effect=poisoned(jax.ffi.ffi_call)) as ffi_call:
            results = both_passes(case, inputs, options, self.implementation, jax.jit)
        assert ffi_call.call_count == (0 if self.implementation == "xla" else 2)
        return results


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

    def run(self, case, inputs, **options):
        """Eagerly, with each primitive's lowering for CUDA applied to concrete arrays."""

        def on_kernels(primitive, compute):
            return mock.patch.object(primitive, "impl", functools.partial(primitives.lower, compute, cuda))

        with (
            mock.patch.object(jax.ffi, "ffi_call", side_effect=self.standin.ffi_call) as ffi_call,
            on_kernels(primitives.forward_p, passes.forward),
            on_kernels(primitives.backward_p, passes.backward),
        ):
            results = both_passes(case, inputs, options, f"cuda:{self.forced}", lambda function: function)
        assert ffi_call.call_count == 2
        return results
