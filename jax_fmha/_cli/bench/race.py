"""Compiles, checks and times each contender in one pass. A failure costs only that contender's row."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._cli.bench import formula
from jax_fmha._cli.bench.contenders import CONTENDERS, Contender, Refusal, check_room
from jax_fmha._cli.bench.problem import OPERANDS, Arrays, Problem
from jax_fmha._measure import timing
from jax_fmha._measure.arrays import QUICK_COMPILE, relative_error

Inputs = tuple[Arrays, Array | None]  # The second is the output's gradient, in training.


@dataclasses.dataclass
class Row:
    seconds: float = 0
    temporary_bytes: int = 0
    error: float | None = None  # None if there is no reference.
    failure: str = ""

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # JAX and cuDNN refuse with errors of many types.
            self.failure = _reason(error)


def _reason(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    if isinstance(error, Refusal):
        return line
    kind = "out of memory" if "RESOURCE_EXHAUSTED" in line else type(error).__name__
    return f"{kind}: {line.removeprefix('RESOURCE_EXHAUSTED: ')[:300]}"


def _results(contender: Contender, problem: Problem, arrays: Arrays, d_output: Array | None) -> list[Array]:
    """The output, and in training the gradients of the query, key and value."""
    if d_output is None:
        return [contender(problem, arrays)]
    output, pull_back = jax.vjp(lambda x: contender(problem, arrays | x), {x: arrays[x] for x in OPERANDS})
    return [output, *pull_back(d_output)[0].values()]


def _reference(problem: Problem, arrays: Arrays, d_output: Array | None) -> list[Array]:
    operands, d_output = jax.tree.map(jnp.float32, ({x: arrays[x] for x in OPERANDS}, d_output))
    return _results(formula.in_chunks, problem, arrays | operands, d_output)


def _compiled(function: Callable[..., Any], inputs: Inputs, options: Any = None) -> jax.stages.Compiled:
    compiled = jax.jit(function).lower(*inputs).compile(options)
    check_room("its temporary arrays take", timing.temporary_bytes(compiled))
    return compiled


@jax.jit
def _largest_error(results: Sequence[Array], expected: Sequence[Array]) -> Array:
    """A result that should be all zeros, such as a gradient with one key, has its absolute error."""
    errors = [
        jnp.where(want.any(), relative_error(got, want), jnp.linalg.norm(got.astype(jnp.float32)))
        for got, want in zip(results, expected, strict=True)
    ]
    return jnp.stack(errors).max()


def race(problem: Problem, is_training: bool, rounds: int) -> tuple[dict[str, Row], str]:
    """Each contender's row, and why there is no reference, if there is none."""
    inputs = problem.arrays(), problem.output_gradient() if is_training else None
    # Each has its own dropout pattern, so only results without dropout can be compared.
    undropped = dataclasses.replace(problem, dropout=0.0)
    rows, reference, expected = {name: Row() for name in CONTENDERS}, Row(), None
    with reference.catching():
        program = _compiled(functools.partial(_reference, undropped), inputs, QUICK_COMPILE)
        expected = jax.block_until_ready(program(*inputs))

    def prepare(contender: Contender, row: Row) -> timing.Repeat:
        timed = _compiled(functools.partial(_results, contender, problem), inputs)
        runner = timing.jax_runner(lambda: timed(*inputs))
        runner.repeat(1)  # Our kernels compile in their first call.
        row.temporary_bytes = timing.temporary_bytes(timed)
        if expected is not None:
            function = functools.partial(_results, contender, undropped)
            checked = _compiled(function, inputs) if problem.dropout else timed
            row.error = float(_largest_error(checked(*inputs), expected))

        def repeat(calls: int) -> None:
            if not row.failure:
                with row.catching():
                    runner.repeat(calls)

        return repeat

    repeats = {}
    for name, contender in CONTENDERS.items():
        with rows[name].catching():
            repeats[name] = prepare(contender, rows[name])
    for name, seconds in timing.median_seconds(repeats, rounds).items():
        rows[name].seconds = seconds
    return rows, reference.failure
