"""How contenders are timed.

A GPU throttles under sustained load. So contenders take turns in short bursts, with a rest before each.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

BURST_SECONDS = 0.04
REST_SECONDS = 0.04

Repeat = Callable[[int], object]  # Makes that many dispatches back to back, and waits for the last.


class Runner(NamedTuple):
    """A program with its inputs."""

    results: Callable[[], Sequence[Array]]
    repeat: Repeat


def jax_runner(call: Callable[[], Sequence[Array]]) -> Runner:
    def repeat(calls: int) -> None:
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())

    return Runner(lambda: jax.block_until_ready(call()), repeat)


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    analysis: Any = compiled.memory_analysis()
    return analysis.temp_size_in_bytes


def seconds_a_call(repeat: Repeat, calls: int = 1) -> float:
    start = time.perf_counter()
    repeat(calls)
    return (time.perf_counter() - start) / calls


def _calls_in_a_burst(repeat: Repeat) -> int:
    calls = 1
    for _ in range(2):  # A lone call is mostly latency, so estimate again from a burst.
        calls = max(1, round(BURST_SECONDS / seconds_a_call(repeat, calls)))
    return calls


def median_seconds(
    contenders: Mapping[str, Repeat], rounds: int, rest: float | None = None
) -> dict[str, float]:
    """Each contender's time for one call. All must have run before, so that nothing compiles here."""
    calls = {name: _calls_in_a_burst(repeat) for name, repeat in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            time.sleep(REST_SECONDS if rest is None else rest)
            samples[name].append(seconds_a_call(contenders[name], calls[name]))
        order = order[1:] + order[:1]  # Nobody always goes first.
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
