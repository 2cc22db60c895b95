"""The outcome of the race: a row for each case, and their means."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from bench.harness.chain import Plan
from bench.suites.attention.contenders import OURS
from bench.suites.quantized_matmul.cases import QuantizedCase
from bench.suites.quantized_matmul.contenders import CUBLAS, SIXTEEN_BIT

# Of the relative error in the 2-norm. Rounding the decoded weight and the result to float16 gives 0.0003.
TOLERANCE = 0.003


@dataclasses.dataclass(frozen=True)
class Entry:
    seconds: float  # For one product.
    error: float
    plan: Plan
    temporary_bytes: int | None

    @property
    def correct(self) -> bool:
        return self.error <= TOLERANCE


@dataclasses.dataclass(frozen=True)
class Row:
    case: QuantizedCase
    entries: dict[str, Entry]
    skipped: dict[str, str]  # Each contender that did not run, and why.
    weight_bytes: int  # Of ours, with its scales.
    copy_bandwidth: float

    @property
    def passed(self) -> bool:
        return OURS in self.entries and self.entries[OURS].correct

    @property
    def speed_ups(self) -> dict[str, float]:
        """Each contender's speed over the faster 16-bit product's."""
        sixteen_bit = [self.entries[name].seconds for name in SIXTEEN_BIT if name in self.entries]
        return {name: min(sixteen_bit) / e.seconds for name, e in self.entries.items() if sixteen_bit}

    @property
    def bandwidth_share(self) -> float | None:
        """The least that our product must move in a second, over what a copy moves."""
        if OURS not in self.entries:
            return None
        moved = self.weight_bytes + self.case.product.activation_bytes
        return moved / self.entries[OURS].seconds / self.copy_bandwidth

    def to_json(self) -> dict[str, Any]:
        entries = {
            name: {
                **dataclasses.asdict(entry),
                "correct": entry.correct,
                "speed_up": self.speed_ups.get(name),
            }
            for name, entry in self.entries.items()
        }
        return {
            "case": self.case.name,
            **dataclasses.asdict(self.case),
            "contenders": entries,
            "skipped": self.skipped,
            "weight_bytes": self.weight_bytes,
            "bandwidth_share": self.bandwidth_share,
        }


@dataclasses.dataclass(frozen=True)
class Mean:
    contender: str
    format: str
    rows: int
    speed_up: float
    over_cublas: float
    shapes: int  # How many it is the mean of.


def geometric_means(rows: Sequence[Row]) -> list[Mean]:
    """Over the listed shapes, for each quantized contender, format and number of rows."""
    groups = collections.defaultdict(list)
    for row in rows:
        for name, speed_up in row.speed_ups.items():
            if row.case.product.listed and name not in SIXTEEN_BIT and CUBLAS in row.entries:
                over_cublas = row.entries[CUBLAS].seconds / row.entries[name].seconds
                groups[name, row.case.format.name, row.case.product.rows].append((speed_up, over_cublas))
    means = []
    for key, group in groups.items():
        speed_up, over_cublas = map(statistics.geometric_mean, zip(*group, strict=True))
        means.append(Mean(*key, speed_up, over_cublas, len(group)))
    return means
