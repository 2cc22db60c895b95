"""The outcome of a race: a row for each case and pass, and their summary."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from bench.suites.attention.cases import Pass
from bench.suites.attention.contenders import OURS
from bench.suites.attention.reference import TOLERANCE


@dataclasses.dataclass(frozen=True)
class Entry:
    seconds: float
    tflops: float
    errors: dict[str, float]

    @property
    def wrong_results(self) -> dict[str, float]:
        return {name: error for name, error in self.errors.items() if not error <= TOLERANCE}


@dataclasses.dataclass(frozen=True)
class Row:
    case: str
    pass_: Pass
    entries: dict[str, Entry]
    skipped: dict[str, str]  # Each contender that did not run, and why.
    unranked: tuple[str, ...] = ()  # Peers that are shown, but that the ratio leaves out.

    @property
    def ours_is_right(self) -> bool:
        return OURS in self.entries and not self.entries[OURS].wrong_results

    @property
    def fastest_peer(self) -> str | None:
        """A peer with a wrong result counts too: leaving it out could only flatter us."""
        peers = [name for name in self.entries if name not in (OURS, *self.unranked)]
        return min(peers, key=lambda name: self.entries[name].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.fastest_peer if OURS in self.entries else None
        return self.entries[peer].seconds / self.entries[OURS].seconds if peer else None

    def to_json(self) -> dict[str, Any]:
        entries = {
            name: {**dataclasses.asdict(entry), "correct": not entry.wrong_results}
            for name, entry in self.entries.items()
        }
        return {
            "case": self.case,
            "pass": self.pass_,
            "contenders": entries,
            "skipped": self.skipped,
            "unranked": self.unranked,
            "fastest_peer": self.fastest_peer,
            "ratio": self.ratio,
        }


def summarize(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """For each pass, our speed over the fastest peer's, across the cases that some peer ran."""
    summary: dict[str, dict[str, float]] = {}
    for pass_ in Pass:
        if ratios := [row.ratio for row in rows if row.pass_ is pass_ and row.ratio is not None]:
            mean = statistics.geometric_mean(ratios)
            summary[pass_] = {"geometric_mean": mean, "minimum": min(ratios), "cases": len(ratios)}
    return summary
