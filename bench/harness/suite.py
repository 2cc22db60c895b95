"""What a suite is made of, and running one."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bench.harness import report
from bench.harness.plot import Draw, save_plot
from bench.harness.race import Pass, Settings, progress
from bench.harness.results import Result, Row, environment

Measure = Callable[[Sequence[Any], Settings], Iterator[Row]]


@dataclasses.dataclass(frozen=True)
class Suite:
    cases: Sequence[Any]  # Each has a `name`.
    measure: Measure
    unit: report.Unit
    tables: Callable[[Sequence[Row]], list[str]]  # The Markdown of each of its blocks in the docs, in order.
    draw: Draw | None = None


def each_case(race: Callable[[Any, Settings], Row]) -> Measure:
    """For a suite whose cases share nothing."""
    return lambda cases, settings: (race(case, settings) for case in cases)


def run(name: str, suite: Suite, cases: Sequence[Any], settings: Settings) -> bool:
    """Measures, prints and saves. Returns whether ours ran and was right in every row."""
    result = Result(name, settings.commit, environment(), settings.rounds)
    try:
        for row in suite.measure(cases, settings):
            result.rows.append(row)
            result.save(settings.out)  # After each row, so that a run that is killed keeps what it measured.
            cells = "  ".join(f"{name} {report.cell(row, name, suite.unit)}" for name in row.entries)
            progress(f"{row.case} {row.group}".rstrip() + f", {suite.unit.title}: {cells}")
        result.complete = list(cases) == list(suite.cases) and set(settings.passes) == set(Pass)
    finally:
        if result.rows:
            result.save(settings.out)
            print(report.paragraphs(report.report(result.rows, suite.unit), *suite.tables(result.rows)))
            if suite.draw:
                save_plot(result, suite.draw, settings.out / f"{name}.png")
            progress(f"wrote {settings.out / name}.json")
    return all(row.passed for row in result.rows)
