"""Races steps that Python dispatches back to back. One with a state also runs inside a device loop."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.chain import JaxChain, Plan
from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.results import Row
from bench.suites.dispatched.cases import Call, Layer, Step
from bench.suites.quantized_matmul.cases import Encoding, Weight
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error
from jax_fmha._measure.timing import Runner, jax_runner

LOOP = " loop"  # Ends the name of a contender in a device loop.
# Of the relative error in the 2-norm. The roundings of 128 matmuls in bfloat16 add up to about 0.03.
TOLERANCES = {"float16": 0.015, "bfloat16": 0.1}
_LOOP_PLAN = Plan(operands=1, length=1, laps=128)  # So long that the host's time to start it is about 1%.

Operands = list[list[Weight]]  # By layer.


@functools.partial(jax.jit, static_argnames=("dtype", "shape"))
def _draw(seed: int, dtype: str, shape: tuple[int, ...]) -> Array:
    """Scaled so that a matmul keeps the deviation of x."""
    return (noise(seed, "float32", *shape) / math.sqrt(shape[0])).astype(dtype)


def _operand(encoding: Encoding, dtype: str, shape: tuple[int, ...], seed: int) -> Weight:
    return encoding.encode(_draw(seed, dtype, shape))


def _x(step: Step) -> Array:
    return noise(0, step.dtype, *step.x_shape)


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILE)
def _float32_layer(layer: Layer, call: Call, x: Array, decoded: Sequence[Array]) -> Array:
    with jax.default_matmul_precision("highest"):
        return layer(call, x, decoded)


def _expected(step: Step, encoding: Encoding, operands: Operands) -> Array:
    def layer(x: Array, own: Sequence[Weight]) -> Array:
        return _float32_layer(step.layer, step.reference, x, [encoding.decode(one) for one in own])

    return step.through(layer, _x(step).astype(jnp.float32), operands).block_until_ready()


def _dispatched(step: Step, name: str, operands: Operands) -> Callable[[], Runner]:
    """Called through `jit`, whose handling of the arguments is part of the host's time."""
    contender, x = step.field[name], _x(step)
    donated = (0,) if step.has_state else ()
    jitted = jax.jit(
        step.function(contender.call), donate_argnums=donated, compiler_options=dict(contender.options)
    )
    jitted.lower(x, operands).compile()

    def call() -> list[Array]:
        nonlocal x
        result = jitted(x, operands)
        x = result if step.has_state else x
        return [result]

    return lambda: jax_runner(call)


def _looped(step: Step, name: str, operands: Operands) -> Callable[[], Runner]:
    contender, x = step.field[name], _x(step)
    x_type, types = jax.eval_shape(lambda *arrays: arrays, x, operands)
    chain = JaxChain(step.function(contender.call), x_type, types, _LOOP_PLAN, contender.options)
    return lambda: chain.bind([x], [operands])


def _names(step: Step) -> list[str]:
    return [*step.field, *(name + LOOP for name in step.field if step.has_state)]


def race_steps(steps: Sequence[Step], settings: Settings) -> Iterator[Row]:
    operand = functools.cache(_operand)  # Steps share them.

    def operands(step: Step, name: str) -> Operands:
        make = functools.partial(operand, step.field[name].encoding, step.dtype)
        return [
            [make(shape, seed) for seed, shape in enumerate(step.shapes, 1 + layer * len(step.shapes))]
            for layer in range(1 if step.shared else step.layers)
        ]

    def prepare(step: Step, name: str) -> Callable[[], Runner]:
        own = name.removesuffix(LOOP)
        return (_dispatched if name == own else _looped)(step, own, operands(step, own))

    def warm_up(step: Step, name: str) -> Array:
        """Compiles our kernels, and returns the expected result."""
        contender, own = step.field[name], operands(step, name)
        layer = functools.partial(step.layer, contender.call)
        jax.jit(layer, compiler_options=QUICK_COMPILE)(_x(step), own[0]).block_until_ready()
        return _expected(step, contender.encoding, own)

    pairs = [(step, name) for step in steps for name in step.field]
    firsts = [
        (step.field[name].encoding, step.dtype, shape, seed)
        for step, name in pairs
        for seed, shape in enumerate(step.shapes, 1)
    ]
    in_threads("compiling the encoders", operand, firsts, settings)
    in_threads("making the weights", operands, pairs, settings)
    programs = in_threads(
        "compiling the programs", prepare, ((step, x) for step in steps for x in _names(step)), settings
    )
    expected = in_threads("compiling our kernels and the checks", warm_up, pairs, settings)

    def check(step: Step, name: str) -> Checked:
        runner, own = programs[step, name].result()(), name.removesuffix(LOOP)
        error = float(relative_error(runner.results()[0], expected[step, own].result()))
        runner.repeat(2)  # XLA records its graph in an early dispatch.
        return Checked(runner.repeat, {"result": error}, {}, 1 if name == own else _LOOP_PLAN.laps)

    for step in steps:
        params = {key: getattr(step, key) for key in ("label", "dtype", "layers", "shared", "has_state")}
        row = Row(step.name, params, TOLERANCES[step.dtype])
        yield race(row, _names(step), functools.partial(check, step), settings.rounds)
