"""Races quantized matmuls. All the formats of one size share a row, and so one timing of the 16-bit peers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.chain import Chain, unwritten
from bench.harness.race import Checked, Settings, attempt, in_threads, race
from bench.harness.results import OURS, Row
from bench.suites.quantized_matmul import contenders
from bench.suites.quantized_matmul.cases import (
    Contender,
    Encoding,
    Matmul,
    QuantizedCase,
    Weight,
)
from jax_fmha._measure import timing
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error

# Of the relative error in the 2-norm. Rounding the decoded weight and the result to float16 gives 0.0003.
# bfloat16 has three bits fewer.
TOLERANCES = {"float16": 0.003, "bfloat16": 0.015}
# Rounding x to FP8 gives 0.027, and rounding x and the weight to int8 gives 0.012.
TOLERANCE_IN_8_BITS = 0.035
_COPIED_BYTES = 2**30
# Up to this M a matmul is bound by memory, and does not draw the power that makes a GPU throttle.
_LARGEST_COOL_M = 64
_COOL_REST_SECONDS = 0.005

Field = Mapping[str, Future[Contender]]
Peers = Mapping[str, Callable[[QuantizedCase], Contender]]


def _field(cases: Sequence[QuantizedCase], peers: Peers) -> Field:
    """A quantized contender's name ends with its format."""
    makers = {OURS: contenders.ours, **peers}
    return {
        name
        if name in (*contenders.SIXTEEN_BIT, contenders.CUBLAS_FP8)
        else f"{name} {case.format.name}": attempt(make, case)
        for case in cases
        for name, make in makers.items()
    }


@functools.partial(jax.jit, static_argnames="gradient", compiler_options=QUICK_COMPILE)
def _error(result: Array, x: Array, decoded: Array, gradient: bool) -> Array:
    expected = jnp.dot(x.astype(jnp.float32), decoded.T if gradient else decoded, precision="highest")
    return relative_error(result, expected)


def _warm_up(matmul: Matmul, encoding: Encoding, is_ours: bool) -> None:
    """Compiles our kernels, and the small programs that make and check a chain's operands."""
    x, weight = matmul.x(0), encoding.encode(matmul.weight(0))
    result = unwritten(matmul.result_type)
    if is_ours:
        result = jax.jit(matmul.link(contenders.our_matmul(matmul)))(x, weight)
    _error(result, x, encoding.decode(weight), matmul.gradient).block_until_ready()


def _copy_bandwidth(rounds: int) -> float:
    """Bytes read and written in a second."""
    source = noise(0, "float16", _COPIED_BYTES // 2)
    runner = timing.jax_runner(lambda: [jnp.copy(source)])
    runner.results()
    return 2 * source.nbytes / timing.median_seconds({"copy": runner.repeat}, rounds)["copy"]


def _race(
    row: Row,
    matmul: Matmul,
    field: Field,
    chains: Mapping[str, Future[Chain]],
    weights: dict[Encoding, list[Weight]],
    rounds: int,
) -> Row:
    x = functools.cache(matmul.x)

    def check(name: str) -> Checked:
        encoding, chain = field[name].result().encoding, chains[name].result()
        count, made = chain.plan.operands, weights.setdefault(encoding, [])
        made += (encoding.encode(matmul.weight(index)) for index in range(len(made), count))
        runner = chain.bind([field[name].result().encode_x(x(index)) for index in range(count)], made[:count])
        results = runner.results()
        error = max(
            float(_error(results[end], x(end), encoding.decode(made[end]), matmul.gradient))
            for end in (0, count - 1)
        )
        figures = {"temporary_bytes": chain.temporary_bytes, "plan": dataclasses.astuple(chain.plan)}
        if name.startswith(OURS):  # The least that it must move.
            figures["bytes"] = made[0].nbytes + x(0).nbytes + results[0].nbytes
        return Checked(runner.repeat, {"result": error}, figures, chain.plan.calls)

    return race(row, field, check, rounds, _COOL_REST_SECONDS if matmul.m <= _LARGEST_COOL_M else None)


def race_matmuls(cases: Sequence[QuantizedCase], settings: Settings, peers: Peers) -> Iterator[Row]:
    by_matmul = {case.matmul: [other for other in cases if other.matmul == case.matmul] for case in cases}
    fields = {matmul: _field(some, peers) for matmul, some in by_matmul.items()}

    def prepare(matmul: Matmul) -> dict[str, Future[Chain]]:
        # In turn, so that XLA autotunes a matmul once for all the contenders that hold it.
        field = fields[matmul]
        return {name: attempt(lambda made: made.result().prepare(matmul), field[name]) for name in field}

    chains = in_threads("compiling the programs", prepare, zip(fields), settings)
    # Neighbours in the queue differ in K and N, or they would all wait for the same compilation.
    warm_ups = [
        (matmul, made.result().encoding, name.startswith(OURS))
        for matmul in sorted(fields, key=lambda matmul: matmul.m)
        for name, made in fields[matmul].items()
        if not made.exception()
    ]
    in_threads("compiling our kernels and the checks", _warm_up, warm_ups, settings)
    bandwidth = _copy_bandwidth(settings.rounds)

    for size in dict.fromkeys((matmul.k, matmul.n, matmul.dtype) for matmul in fields):
        weights: dict[Encoding, list[Weight]] = {}  # Kept for every M, and freed before the next size's.
        for matmul in (matmul for matmul in fields if (matmul.k, matmul.n, matmul.dtype) == size):
            formats = [case.format.name for case in by_matmul[matmul]]
            params = dataclasses.asdict(matmul) | {"formats": formats, "copy_bytes_a_second": bandwidth}
            row = Row(
                matmul.name, params, TOLERANCE_IN_8_BITS if matmul.precision else TOLERANCES[matmul.dtype]
            )
            yield _race(row, matmul, fields[matmul], chains[(matmul,)].result(), weights, settings.rounds)
