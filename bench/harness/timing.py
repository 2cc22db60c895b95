"""How contenders are timed.

A GPU slows down under sustained load. So contenders take turns in short bursts, with a rest before each.
"""

import statistics
import time
from collections.abc import Callable, Mapping

BURST_SECONDS = 0.04
REST_SECONDS = 0.04

Repeat = Callable[[int], None]  # Makes that many calls back to back, and waits for the last.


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
