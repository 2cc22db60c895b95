"""The race driver: each contender of a case is checked, and then all take turns to be timed.

A suite compiles its programs `in_threads` first. Our kernels compile in their first call, so a second batch
of threads makes that call, after XLA's autotuning, which it would disturb. What fails in either batch fails
again in the contender's check, which reports it.
"""

import dataclasses
import enum
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from bench.harness.results import OURS, Entry, Row
from jax_fmha._measure import timing

T = TypeVar("T")
_START = time.monotonic()


class Pass(enum.StrEnum):
    FORWARD = "forward"
    TRAINING = "training"  # Forward and backward, with every gradient.


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command line chooses for every suite."""

    out: Path
    peers: tuple[str, ...]
    rounds: int
    jobs: int
    passes: tuple[Pass, ...] = tuple(Pass)
    commit: str = ""

    def chosen(self, peers: Mapping[str, T]) -> dict[str, T]:
        return {name: peer for name, peer in peers.items() if name in self.peers}


class Skip(Exception):
    """A peer cannot run a case, for the reason given."""


@dataclasses.dataclass(frozen=True)
class Checked:
    """A contender that has run once, and is ready to be timed."""

    repeat: timing.Repeat
    errors: dict[str, float]
    figures: dict[str, Any]
    calls_a_dispatch: int = 1
    # The GPU waits for the host only before a burst's first dispatch. For a program of hundreds of calls
    # that takes milliseconds, which a longer burst amortizes, as a stream of tokens does.
    least_dispatches: int = 1

    def run(self, runs: int) -> None:
        self.repeat(runs * self.least_dispatches)

    def entry(self, seconds_a_run: float) -> Entry:
        calls = self.calls_a_dispatch * self.least_dispatches
        return Entry(seconds_a_run / calls, self.errors, self.figures)


def progress(message: str) -> None:
    """To stderr, which leaves stdout to the tables."""
    print(f"[{time.monotonic() - _START:4.0f} s] {message}", file=sys.stderr, flush=True)


def attempt(function: Callable[..., T], *args: Any) -> Future[T]:
    """Calls it on this thread, and keeps an exception for whoever asks for the result."""
    future: Future[T] = Future()
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)
    return future


def in_threads(
    what: str, function: Callable[..., T], calls: Iterable[tuple], settings: Settings
) -> dict[tuple, Future[T]]:
    """Calls it with each distinct tuple of arguments, and waits for all."""
    progress(f"{what}, on {settings.jobs} threads")
    with ThreadPoolExecutor(settings.jobs) as pool:
        return {args: pool.submit(function, *args) for args in dict.fromkeys(calls)}


def reason(name: str, error: Exception) -> str:
    """Why a contender did not run, in one line. A failure of ours also gets its traceback printed."""
    if name.startswith(OURS):
        traceback.print_exception(error)
    error.__traceback__ = None  # A future may keep the error, and these frames hold the case's arrays.
    if isinstance(error, Skip):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error})"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def race(
    row: Row, names: Iterable[str], check: Callable[[str], Checked], rounds: int, rest: float | None = None
) -> Row:
    """Fills in the row, whatever fails: the other contenders and cases are still worth their time."""
    checked, skipped = {}, {}
    seconds: dict[str, float] = {}
    for name in names:
        try:
            checked[name] = check(name)
        except Exception as error:
            skipped[name] = reason(name, error)

    running = ""

    def run(name: str, runs: int) -> None:
        nonlocal running
        running = name
        checked[name].run(runs)

    while checked and not seconds:
        try:
            seconds = timing.median_seconds({x: functools.partial(run, x) for x in checked}, rounds, rest)
        except Exception as error:  # The others start again.
            skipped[running] = reason(running, error)
            del checked[running]
    entries = {name: checked[name].entry(x) for name, x in seconds.items()}
    return dataclasses.replace(row, entries=entries, skipped=skipped)
