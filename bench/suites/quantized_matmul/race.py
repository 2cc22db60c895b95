"""Compiles every contender for every product, then checks and times them, a shape at a time.

All the formats of one product run in one heat, so the 16-bit products are timed once for all of them.
"""

import collections
import dataclasses
import functools
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness import timing
from bench.harness.chain import Chain, unwritten
from bench.harness.progress import progress
from bench.harness.settings import Settings
from bench.suites.attention.cases import noise
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import jax_runner, reason_for
from bench.suites.attention.reference import QUICK_COMPILE, relative_error
from bench.suites.quantized_matmul import contenders
from bench.suites.quantized_matmul.cases import DTYPE, Product, QuantizedCase, Shape, Weight
from bench.suites.quantized_matmul.contenders import Contender, Encoding
from bench.suites.quantized_matmul.rows import Entry, Row

_COPIED_BYTES = 2**30
# Products of so few rows wait for memory, and do not draw the power that makes a GPU slow down.
_MOST_COOL_ROWS = 64
_COOL_REST_SECONDS = 0.005


@dataclasses.dataclass
class _Heat:
    """The cases of one product. Contenders go by name within a case, and by label within the heat."""

    product: Product
    labels: dict[QuantizedCase, dict[str, str]] = dataclasses.field(default_factory=dict)
    refusals: dict[QuantizedCase, dict[str, str]] = dataclasses.field(default_factory=dict)
    contenders: dict[str, Contender] = dataclasses.field(default_factory=dict)
    chains: dict[str, Chain] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def enter(self, case: QuantizedCase, peers: Sequence[str]) -> None:
        chosen = {name: peer for name, peer in contenders.PEERS.items() if name in peers}
        field = {OURS: contenders.ours, contenders.CUBLAS: contenders.cublas, **chosen}
        self.labels[case], self.refusals[case] = {}, {}
        for name, make in field.items():
            try:
                contender = make(case)
            except Exception as error:
                self.refusals[case][name] = reason_for(error)
            else:
                self.labels[case][name] = contender.label
                self.contenders[contender.label] = contender

    def fail(self, label: str, error: Exception) -> None:
        """The race goes on even if it is ours that failed: the other cases are still worth their time."""
        self.failures[label] = reason_for(error)
        if label.startswith(OURS):
            traceback.print_exception(error)

    def compile(self) -> None:
        # In turn, so that XLA tunes a product once for all the contenders that hold it.
        for label, contender in self.contenders.items():
            try:
                self.chains[label] = contender.prepare(self.product)
            except Exception as error:
                self.fail(label, error)


class _Weights:
    """The weights of one shape, each made when it is first needed and kept for the other numbers of rows."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._made: dict[Encoding, list[Weight]] = collections.defaultdict(list)

    def first(self, count: int, encoding: Encoding) -> list[Weight]:
        made = self._made[encoding]
        made += (encoding.encode(self._shape.weight(index)) for index in range(len(made), count))
        return made[:count]


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _relative_error(result: Array, x: Array, decoded: Array) -> Array:
    return relative_error(result, jnp.dot(x.astype(jnp.float32), decoded, precision="highest"))


def _warm_up(product: Product, encoding: Encoding, ours: bool) -> None:
    """Compiles the small programs that make and check a chain's operands, and our kernels."""
    x, weight = product.x(0), encoding.encode(product.shape.weight(0))
    result = unwritten(product.result_type)
    if ours:
        result = jax.jit(jax_fmha.quantized_matmul)(x, weight)
    _relative_error(result, x, encoding.decode(weight)).block_until_ready()


def _compile_ahead(heats: Sequence[_Heat], jobs: int) -> None:
    progress(f"compiling {sum(len(heat.contenders) for heat in heats)} programs on {jobs} threads")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(_Heat.compile, heats))

    # Our kernels compile in their first call. That waits until now, so as not to disturb XLA's tuning.
    progress("compiling our kernels and the checks")
    with ThreadPoolExecutor(jobs) as pool:
        # Neighbours in the queue differ in shape, or they would all wait for the same compilation.
        for heat in sorted(heats, key=lambda heat: heat.product.rows):
            our_encodings = {contenders.quantized(case.format) for case in heat.labels}
            for encoding in {contender.encoding for contender in heat.contenders.values()}:
                # What fails here fails again in its heat, which reports it.
                pool.submit(_warm_up, heat.product, encoding, encoding in our_encodings)


def _copy_bandwidth(rounds: int) -> float:
    """Bytes read and written in a second."""
    source = noise(0, _COPIED_BYTES // 2, DTYPE)
    runner = jax_runner(lambda: [jnp.copy(source)])
    runner.results()
    return 2 * source.nbytes / timing.median_seconds({"copy": runner.repeat}, rounds)["copy"]


def _check_and_time(heat: _Heat, weights: _Weights, rounds: int) -> dict[str, Entry]:
    """An entry for each contender that ran, by label. The others join the heat's failures."""
    x = functools.cache(heat.product.x)
    repeats, errors = {}, {}
    for label, chain in heat.chains.items():
        encoding = heat.contenders[label].encoding
        try:
            operands = weights.first(chain.plan.operands, encoding)
            runner = chain.bind([x(index) for index in range(len(operands))], operands)
            results = runner.results()
            errors[label] = max(
                float(_relative_error(results[end], x(end), encoding.decode(operands[end])))
                for end in (0, len(operands) - 1)
            )
        except Exception as error:
            heat.fail(label, error)
        else:
            repeats[label] = runner.repeat

    rest = _COOL_REST_SECONDS if heat.product.rows <= _MOST_COOL_ROWS else None
    entries = {}
    for label, seconds in timing.median_seconds(repeats, rounds, rest).items():
        chain = heat.chains[label]
        entries[label] = Entry(seconds / chain.plan.calls, errors[label], chain.plan, chain.temporary_bytes)
    return entries


def race(cases: Sequence[QuantizedCase], settings: Settings) -> Iterator[Row]:
    heats = {case.product: _Heat(case.product) for case in cases}
    for case in cases:
        heats[case.product].enter(case, settings.peers)
    _compile_ahead(list(heats.values()), settings.jobs)
    bandwidth = _copy_bandwidth(settings.rounds)
    progress(f"a copy moves {bandwidth / 1e9:,.0f} GB/s")

    for shape in dict.fromkeys(product.shape for product in heats):
        weights = _Weights(shape)  # Frees those of the last shape.
        for heat in (heat for heat in heats.values() if heat.product.shape == shape):
            entries = _check_and_time(heat, weights, settings.rounds)
            for case, labels in heat.labels.items():
                ran = {name: entries[label] for name, label in labels.items() if label in entries}
                failed = {name: heat.failures[label] for name, label in labels.items() if name not in ran}
                weight_bytes = weights.first(1, contenders.quantized(case.format))[0].nbytes
                yield Row(case, ran, heat.refusals[case] | failed, weight_bytes, bandwidth)
