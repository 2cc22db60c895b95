"""The program that is timed: laps of a chain of products, whose weights together overflow L2.

The host spends longer on a product's arguments and result than the GPU spends on a small product, however
long the chain is. So the program loops over its chain, and the host pays once for all the laps.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from bench.programs import Runner, jax_runner
from bench.quantized.cases import DTYPE, Product

L2_BYTES = 50 * 2**20
_L2_OVERFLOWS = 4
_FEWEST_PRODUCTS = 8  # XLA makes no CUDA graph of a few kernels.
_LAP_SECONDS = 1.5e-3  # Hides the gap between two graphs, and the kernel that counts the laps: about 15 us.
_CALL_SECONDS = 10e-3

# An H100's best, so that a chain is never shorter than planned.
_BYTES_A_SECOND = 3e12
_FLOPS_A_SECOND = 8e14
_LAUNCH_SECONDS = 2e-6

# Nothing in a graph may run side by side, whatever XLA's default is.
_IN_ORDER = {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}

Weight = Any  # In a contender's own encoding.
Multiply = Callable[[Array, Weight], Array]


@dataclasses.dataclass(frozen=True)
class Plan:
    weights: int  # The chain goes round these, and as many activations.
    length: int
    laps: int


def plan_chain(product: Product, stored_bits: int, moved_bits: int) -> Plan:
    """The bits are for one value of the weight: as it is stored, and as memory traffic in one product."""
    values = product.shape.inputs * product.shape.outputs
    seconds = _LAUNCH_SECONDS + max(
        values * moved_bits / 8 / _BYTES_A_SECOND, product.flops / _FLOPS_A_SECOND
    )
    to_overflow = _L2_OVERFLOWS * L2_BYTES / (values * stored_bits / 8)
    weights = math.ceil(max(_FEWEST_PRODUCTS, to_overflow))
    length = weights * math.ceil(_LAP_SECONDS / (weights * seconds))
    return Plan(weights, length, laps=math.ceil(_CALL_SECONDS / (length * seconds)))


class Chain(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def temporary_bytes(self) -> int | None: ...

    def bind(self, xs: Sequence[Array], weights: Sequence[Weight]) -> Runner:
        """The operands must outlive the runner."""


def unwritten_result(product: Product) -> Array:
    return jnp.full((product.rows, product.shape.outputs), jnp.nan, DTYPE)


def run_laps(
    multiply: Multiply, laps: int, xs: list[Array], weights: list[Weight], results: list[Array]
) -> list[Array]:
    """`results` only lends its memory. A barrier is no kernel, but XLA moves and merges nothing across it."""

    def lap(index: Array, results: list[Array]) -> list[Array]:
        # The first product waits for the lap's index, so none is the same in every lap as far as XLA knows.
        done = [index]
        for _, (x, weight) in zip(results, itertools.cycle(zip(xs, weights, strict=True))):
            done[-1], x, weight = jax.lax.optimization_barrier((done[-1], x, weight))
            done.append(multiply(x, weight))
        return done[1:]

    return jax.lax.fori_loop(0, laps, lap, results)


class JaxChain:
    """One jitted function, compiled ahead of time."""

    def __init__(
        self,
        multiply: Multiply,
        weight_type: Weight,
        product: Product,
        plan: Plan,
        options: Mapping[str, Any],
    ) -> None:
        self.plan, self._product = plan, product
        x = jax.ShapeDtypeStruct((product.rows, product.shape.inputs), jnp.dtype(DTYPE))
        result = jax.ShapeDtypeStruct((product.rows, product.shape.outputs), jnp.dtype(DTYPE))
        # Donated results keep their addresses, so XLA never has to record its graph again.
        jitted = jax.jit(run_laps, static_argnums=(0, 1), donate_argnames="results", keep_unused=True)
        types = [x] * plan.weights, [weight_type] * plan.weights, [result] * plan.length
        self.compiled = jitted.lower(jax.jit(multiply), plan.laps, *types).compile({**options, **_IN_ORDER})

    @property
    def temporary_bytes(self) -> int:
        analysis: Any = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes

    def bind(self, xs: Sequence[Array], weights: Sequence[Weight]) -> Runner:
        operands = list(xs), list(weights)
        results = [unwritten_result(self._product) for _ in range(self.plan.length)]

        def call() -> list[Array]:
            nonlocal results
            results = self.compiled(*operands, results)
            return results

        return jax_runner(call)
