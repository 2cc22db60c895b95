"""What a contender makes of a case: a program, which runs once it is given inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array

from bench.suites.attention.cases import Case, Inputs, Pass

# In a CUDA graph, independent calls could run side by side, and new results' addresses mean recording again.
_NO_GRAPHS: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}


class Skip(Exception):
    """A peer cannot run a case, for the reason given."""


class Program(Protocol):
    def bind(self, inputs: Inputs) -> "Runner": ...


@dataclasses.dataclass(frozen=True)
class Runner:
    results: Callable[[], Sequence[Array]]  # The output and, in training, the gradients.
    repeat: Callable[[int], None]  # Makes that many dispatches back to back, and waits for the last.


Prepare = Callable[[Case, Pass], Program]


def jax_runner(call: Callable[[], Sequence[Array]]) -> Runner:
    def repeat(calls: int) -> None:
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())

    return Runner(lambda: jax.block_until_ready(call()), repeat)


class JaxProgram:
    """One jitted function, compiled ahead of time, which makes the case's `calls_a_dispatch` calls.

    `attend` gets `Inputs.differentiable` by position, and `Inputs.keywords`.
    """

    def __init__(self, attend: Callable[..., Array], case: Case, pass_: Pass) -> None:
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

        lowered = jax.jit(calls).lower(case.input_types())
        self.compiled = lowered.compile(_NO_GRAPHS if case.calls_a_dispatch > 1 else None)

    def bind(self, inputs: Inputs) -> Runner:
        return jax_runner(lambda: self.compiled(inputs)[-1])


def reason_for(error: Exception) -> str:
    """Why a contender did not run, in one line."""
    if isinstance(error, Skip):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error})"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
