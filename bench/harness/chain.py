"""The program that times a short call: a device loop over a chain of calls, whose operands overflow L2.

The host spends longer on a call's arguments and result than the GPU spends on a small call, however long
the chain is. So the program runs several laps of its chain, and the host pays once for all of them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._measure.timing import Runner, jax_runner, temporary_bytes

L2_BYTES = 50 * 2**20
L2_OVERFLOWS = 4
_FEWEST_CALLS = 8  # XLA makes no CUDA graph of a few kernels.
_LAP_SECONDS = 1.5e-3  # Hides the gap between two graphs, and the kernel that counts the laps: about 15 us.
_DISPATCH_SECONDS = 10e-3

# An H100's best, so that a chain is never shorter than planned.
_BYTES_A_SECOND = 3e12
_FLOPS_A_SECOND = 8e14
_LAUNCH_SECONDS = 2e-6

# Nothing in a graph may run side by side, whatever XLA's default is.
_IN_ORDER = {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}

Operand = Any  # A weight or a cache, in a contender's own encoding.
Arrays = Any  # An activation or a result: one array, or a tree of them.
Link = Callable[[Arrays, Operand], Arrays]


@dataclasses.dataclass(frozen=True)
class Plan:
    operands: int  # The chain cycles through this many weights or caches, and as many activations.
    length: int  # Calls in one lap.
    laps: int

    @property
    def calls(self) -> int:
        return self.length * self.laps


def plan_chain(
    read_bytes: float,
    moved_bytes: float,
    flops: float = 0,
    overhead: float = _LAUNCH_SECONDS,
    fewest_operands: int = _FEWEST_CALLS,
) -> Plan:
    """From what one call reads of its operand, its memory traffic, its arithmetic, and its other seconds."""
    seconds = overhead + max(moved_bytes / _BYTES_A_SECOND, flops / _FLOPS_A_SECOND)
    operands = math.ceil(max(fewest_operands, L2_OVERFLOWS * L2_BYTES / read_bytes))
    length = operands * math.ceil(max(_FEWEST_CALLS / operands, _LAP_SECONDS / (operands * seconds)))
    return Plan(operands, length, laps=math.ceil(_DISPATCH_SECONDS / (length * seconds)))


class Chain(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def temporary_bytes(self) -> int | None: ...

    def bind(self, xs: Sequence[Arrays], operands: Sequence[Operand]) -> Runner:
        """The operands must outlive the runner."""


def unwritten(like: jax.ShapeDtypeStruct) -> Array:
    return jnp.full(like.shape, jnp.nan, like.dtype)


def run_laps(
    link: Link, laps: int, xs: list[Arrays], operands: list[Operand], results: list[Arrays]
) -> list[Arrays]:
    """`results` is only donated. A barrier launches nothing, but XLA moves and merges nothing across it."""

    def lap(index: Array, results: list[Arrays]) -> list[Arrays]:
        # The first call depends on the lap's index, so XLA cannot hoist any call out of the loop.
        done = [index]
        for _, (x, operand) in zip(results, itertools.cycle(zip(xs, operands, strict=True))):
            done[-1], x, operand = jax.lax.optimization_barrier((done[-1], x, operand))
            done.append(link(x, operand))
        return done[1:]

    return jax.lax.fori_loop(0, laps, lap, results)


class JaxChain:
    """One jitted function, compiled ahead of time."""

    def __init__(
        self,
        link: Link,
        x_type: Arrays,
        operand_type: Operand,
        plan: Plan,
        options: Mapping[str, Any],
    ) -> None:
        link = jax.jit(link)
        self.plan, self._result = plan, jax.eval_shape(link, x_type, operand_type)
        # Donated results keep their addresses, so XLA never has to record its graph again.
        jitted = jax.jit(run_laps, static_argnums=(0, 1), donate_argnames="results", keep_unused=True)
        types = [x_type] * plan.operands, [operand_type] * plan.operands, [self._result] * plan.length
        self.compiled = jitted.lower(link, plan.laps, *types).compile({**options, **_IN_ORDER})
        self.temporary_bytes = temporary_bytes(self.compiled)

    def bind(self, xs: Sequence[Arrays], operands: Sequence[Operand]) -> Runner:
        inputs = list(xs), list(operands)
        results = [jax.tree.map(unwritten, self._result) for _ in range(self.plan.length)]

        def call() -> list[Arrays]:
            nonlocal results
            results = self.compiled(*inputs, results)
            return results

        return jax_runner(call)
