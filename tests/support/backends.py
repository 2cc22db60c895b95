"""Everything that can compute attention, behind one interface."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

import jax_fmha
from jax_fmha import _extension
from jax_fmha._core import runtime
from tests.support.attention import functions
from tests.support.attention.calls import as_called
from tests.support.attention.dense import with_biases_apart

FORCED = ("warp", "ampere", "tf32", "turing", "volta", "fma")
_RESULTS = "output", "residual", "max_score"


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


@contextlib.contextmanager
def poisoned():
    """Meanwhile, results and scratch hold NaN, or all ones, when a kernel starts. It gives the list of the
    targets that were lowered."""
    lowering, targets = jax.ffi.ffi_lowering, []

    # The sharding rule is left out, since it has no place for the further operands.
    def with_poison(target, operand_layouts, result_layouts, extra_attributes):
        def rule(context, *operands, **attributes):
            targets.append(_extension.operation(target).target)
            results = context.avals_out
            fill = mlir.lower_fun(
                lambda: [
                    jnp.full(r.shape, 255 if r.dtype == jnp.uint8 else jnp.nan, r.dtype) for r in results
                ]
            )
            return lowering(
                target,
                operand_layouts=operand_layouts + result_layouts,
                result_layouts=result_layouts,
                operand_output_aliases={len(operands) + i: i for i in range(len(results))},
            )(
                context.replace(avals_in=[*context.avals_in, *results]),
                *operands,
                *fill(context.replace(avals_in=[])),
                **attributes,
            )

        return rule

    with mock.patch.object(jax.ffi, "ffi_lowering", with_poison):
        yield targets


def chosen_implementation(request):
    """The body of a fixture whose parameters are values of `implementation`, or "standin"."""
    if request.param != "standin":
        yield request.param
        return
    with request.getfixturevalue("standin").as_gpu():
        yield "cuda:ampere"


def _is_array(x):
    return all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(x))


def _asking_for(case):
    return {"return_residual": True} | ({"return_max_score": True} if case.max_score else {})


def both_passes(case, inputs, options, implementation, attention=jax_fmha.attention, jit=jax.jit):
    """The public function's results and gradients, by name. Arrays are arguments of the compiled function."""
    options = case.options() | options
    arrays = {name: x for name, x in options.items() if _is_array(x)}
    fixed = {"reproducible": case.reproducible, "precision": case.precision, "implementation": implementation}

    def run(query, key, value, d_output, d_residual, arrays):
        def attend(moving):
            found = as_called(case, attention)(
                **functions.closed(options | arrays | moving | fixed), **_asking_for(case)
            )
            return found[: 1 + case.residual_gradient], dict(zip(_RESULTS, found, strict=False))

        moving = {"query": query, "key": key, "value": value}
        moving |= {name: arrays[name] for name in case.gradients if name in arrays}
        moving |= {name: arrays[name] for name in ("table_weights", "table_gates") if name in arrays}
        _, pull_back, results = jax.vjp(attend, moving, has_aux=True)
        (gradients,) = pull_back((d_output, d_residual)[: 1 + case.residual_gradient])
        return results | {f"d_{name}": x for name, x in with_biases_apart(gradients).items()}

    return jax.tree.map(np.asarray, jit(run)(*inputs, arrays))


class _Backend:
    """It has an `implementation`, and a context `running` that lists the handlers that were lowered."""

    def run(self, case, inputs, **options):
        """Results and gradients, by name. `options` are keywords of `attention` that replace the case's."""
        with self.running() as calls:
            results = both_passes(case, inputs, options, self.implementation)
        shifts = calls.count(runtime.ATTENTION_SHIFT_GRADIENT)
        assert shifts <= bool((case.options() | options).keys() & {"score_mod", "bias", "softcap", "scale"})
        centers = calls.count(runtime.ATTENTION_KEY_CENTER)
        assert centers <= 1 and len(calls) - shifts - centers == (0 if self.implementation == "xla" else 2)
        return results

    def forward(self, case, function, *operands, **options):
        """The output and the residual of `attention`, or of a function like it."""
        arrays = {name: x for name, x in options.items() if _is_array(x)}
        fixed = {"precision": case.precision, "implementation": self.implementation} | _asking_for(case)
        with self.running() as calls:
            results = jax.jit(
                lambda *xs, **named: function(*xs, **functions.closed(options | named | fixed))
            )(*operands, **arrays)
            results = dict(zip(_RESULTS, map(np.asarray, results), strict=False))
        assert len(calls) == (self.implementation != "xla")
        return results


class UnderJax(_Backend):
    """The public function, with one value of `implementation`."""

    def __init__(self, implementation):
        self.implementation, self.running = implementation, poisoned

    def fit(self, case):
        """The case as this back end can run it, and the back end to run it."""
        return adapted(case, self.implementation.partition(":")[2]), self


class OnStandIn(_Backend):
    """The warp family on the host, with one of `FORCED`."""

    def __init__(self, standin, forced):
        self.standin, self.forced = standin, forced
        self.implementation, self.running = f"cuda:{forced}", standin.as_gpu

    def fit(self, case):
        return adapted(case, self.forced), self
