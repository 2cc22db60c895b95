"""What a contender makes of a case: a program, which runs once it is given inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax import Array

from bench.cases import Case, Inputs, Pass


class Skip(Exception):
    """A peer cannot run a case, for the reason given."""


class Program(Protocol):
    def bind(self, inputs: Inputs) -> "Runner": ...


@dataclasses.dataclass(frozen=True)
class Runner:
    results: Callable[[], Sequence[Array]]  # The output and, in training, the three gradients.
    repeat: Callable[[int], None]  # Makes that many calls back to back, and waits for the last.


Prepare = Callable[[Case, Pass], Program]


def jax_runner(call: Callable[[], Sequence[Array]]) -> Runner:
    def repeat(calls: int) -> None:
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())

    return Runner(lambda: jax.block_until_ready(call()), repeat)


class JaxProgram:
    """One jitted function, compiled ahead of time."""

    def __init__(self, attend: Callable[[Array, Array, Array], Array], case: Case, pass_: Pass) -> None:
        def forward(query: Array, key: Array, value: Array) -> tuple[Array, ...]:
            return (attend(query, key, value),)

        def training(query: Array, key: Array, value: Array, d_output: Array) -> tuple[Array, ...]:
            output, pull_back = jax.vjp(attend, query, key, value)
            return output, *pull_back(d_output)

        jitted, self._arity = (jax.jit(forward), 3) if pass_ is Pass.FORWARD else (jax.jit(training), 4)
        self.compiled = jitted.lower(*case.input_types()[: self._arity]).compile()

    def bind(self, inputs: Inputs) -> Runner:
        return jax_runner(functools.partial(self.compiled, *inputs[: self._arity]))


def reason_for(error: Exception) -> str:
    """Why a peer was skipped, in one line."""
    if isinstance(error, Skip):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error})"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
