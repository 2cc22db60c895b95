"""What a contender makes of a case: a program, which runs once it is given inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.race import Pass, Skip, progress, reason
from bench.suites.attention.cases import Case, Inputs
from jax_fmha._measure.timing import Runner, jax_runner, median_seconds

# In a CUDA graph, independent calls could run side by side, and new results' addresses mean recording again.
_NO_GRAPHS: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}


class Program(Protocol):
    def bind(self, inputs: Inputs) -> Runner:
        """Its results are the output and, in training, the gradients."""


Prepare = Callable[[Case, Pass], Program]  # Compiles a case, or raises `Skip`.


def require_16_bits(case: Case) -> None:
    if jnp.dtype(case.dtype).itemsize != 2:
        raise Skip(f"it does not take {case.dtype}")


def require_only(case: Case, *known: str) -> None:
    if unknown := [name for name in case.options if name not in known]:
        raise Skip(f"it has no {' or '.join(unknown)}")


class JaxProgram:
    """One jitted function, compiled ahead of time, which makes the case's `calls_a_dispatch` calls.

    `attend` gets `Inputs.differentiable` by position, and `Inputs.keywords`.
    """

    def __init__(self, attend: Callable[..., Array], case: Case, pass_: Pass) -> None:
        @jax.jit  # Traced and lowered once for all calls: a Pallas kernel takes a second each time.
        def call(inputs: Inputs) -> tuple[Array, ...]:
            function = functools.partial(attend, **inputs.keywords)
            if pass_ is Pass.FORWARD:
                return (function(*inputs.differentiable),)
            output, pull_back = jax.vjp(function, *inputs.differentiable)
            return output, *pull_back(inputs.d_output)

        def calls(inputs: Inputs) -> list[tuple[Array, ...]]:
            # XLA shares no work across a barrier, and drops none while every result is returned.
            done = [call(inputs)]
            for _ in range(case.calls_a_dispatch - 1):
                done[-1], inputs = jax.lax.optimization_barrier((done[-1], inputs))
                done.append(call(inputs))
            return done

        lowered = jax.jit(calls).lower(jax.eval_shape(case.inputs))
        self.compiled = lowered.compile(_NO_GRAPHS if case.calls_a_dispatch > 1 else None)

    def bind(self, inputs: Inputs) -> Runner:
        return jax_runner(lambda: self.compiled(inputs)[-1])


@dataclasses.dataclass(frozen=True)
class Fastest:
    """Whichever of a peer's programs is fastest in a trial. If none runs, the first one's error is raised."""

    candidates: Sequence[Future[JaxProgram]]

    def bind(self, inputs: Inputs) -> Runner:
        trials = []
        for candidate in self.candidates:
            try:
                runner = candidate.result().bind(inputs)
                runner.repeat(1)
                trials.append((median_seconds({"trial": runner.repeat}, rounds=1)["trial"], runner))
            except Exception as error:
                progress(f"a peer's program is left out of its trial: {reason('', error)}")
        if not trials:
            return self.candidates[0].result().bind(inputs)
        return min(trials, key=lambda trial: trial[0])[1]
