"""The outcome of a case: each contender is checked, and then all take turns."""

import dataclasses
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bench.harness import timing
from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.report import print_skips
from bench.harness.settings import Settings
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import reason_for


class Checked(NamedTuple):
    error: float
    repeat: timing.Repeat
    calls_a_dispatch: int
    bytes_a_call: int  # The least that it must read.

    def in_runs_of(self, dispatches: int) -> "Checked":
        """The GPU waits for the host before a burst's first dispatch only. For a program of hundreds of
        calls that is milliseconds, which a longer burst spreads out, as a stream of tokens does."""
        return self._replace(
            repeat=lambda runs: self.repeat(runs * dispatches),
            calls_a_dispatch=self.calls_a_dispatch * dispatches,
        )


@dataclasses.dataclass(frozen=True)
class Entry:
    seconds: float
    bytes_a_second: float
    error: float
    correct: bool


@dataclasses.dataclass(frozen=True)
class Row:
    case: str
    entries: dict[str, Entry]
    skipped: dict[str, str]  # Each contender that did not run, and why.
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether each contender of ours ran and was right."""
        failed = [*self.skipped, *(name for name, entry in self.entries.items() if not entry.correct)]
        return not any(name.startswith(OURS) for name in failed)

    def cell(self, name: str, figure: Callable[[Entry], str]) -> str:
        if name not in self.entries:
            return "FAILED" if name.startswith(OURS) else "-"
        return figure(self.entries[name]) + ("" if self.entries[name].correct else " WRONG")

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.entries if not name.startswith(OURS))
        return min(peers, key=lambda name: self.entries[name].seconds, default=None)

    def time_ratio(self, name: str | None, over: str) -> str:
        if name not in self.entries or over not in self.entries:
            return "-"
        return f"{self.entries[name].seconds / self.entries[over].seconds:.3f}"

    def to_json(self) -> dict[str, Any]:
        entries = {name: dataclasses.asdict(entry) for name, entry in self.entries.items()}
        return {"case": self.case, "contenders": entries, "skipped": self.skipped}


def check_and_time(
    case: str, checks: Mapping[str, Callable[[], Checked]], tolerance: float, rounds: int
) -> Row:
    checked, skipped = {}, {}
    for name, check in checks.items():
        try:
            checked[name] = check()
        except Exception as error:
            if name.startswith(OURS):
                traceback.print_exc()
            skipped[name] = reason_for(error)
    entries = {}
    for name, seconds in timing.median_seconds({n: c.repeat for n, c in checked.items()}, rounds).items():
        distance, _, calls, nbytes = checked[name]
        entries[name] = Entry(seconds / calls, nbytes * calls / seconds, distance, distance <= tolerance)
    return Row(case, entries, skipped, tolerance)


def _print_notes(rows: Sequence[Row]) -> None:
    print_skips([row.skipped for row in rows])
    for row in rows:
        for name, entry in row.entries.items():
            if not entry.correct:
                print(
                    f"WRONG: {name} in {row.case}: relative error {entry.error:.2g} (limit {row.tolerance})"
                )


def record_rows(
    suite: str, race: Iterable[Row], print_rows: Callable[[Sequence[Row]], None], settings: Settings
) -> bool:
    """Runs a race as a suite. Returns whether ours ran and was right in every row."""
    record = Record(suite, settings)
    rows: list[Row] = []
    try:
        for row in race:
            rows.append(row)
            record.add(row.to_json())
            times = (f"{name} {entry.seconds * 1e6:,.1f}" for name, entry in row.entries.items())
            progress(f"{row.case}, us: {'  '.join(times)}")
    finally:
        if rows:
            print_rows(rows)
            _print_notes(rows)
            progress(f"wrote {record.path}")
    return all(row.passed for row in rows)
