"""Runs a race as a suite: with progress lines, a JSON file, tables and a plot."""

from collections.abc import Callable, Mapping, Sequence

from bench.harness import report
from bench.harness.plot import plot_race
from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.rows import Row, summarize
from bench.harness.settings import Settings
from bench.suites.attention.cases import Case
from bench.suites.attention.contenders import OURS, load_peers
from bench.suites.attention.programs import Prepare
from bench.suites.attention.race import race


def record_race(
    suite: str,
    cases: Sequence[Case],
    field: Mapping[str, Prepare],
    settings: Settings,
    print_rows: Callable[[Sequence[Row], Sequence[str]], None] = report.print_race,
) -> bool:
    """Races the contenders of `field`. Returns whether ours ran and was right in every row."""
    record = Record(suite, settings)
    rows: list[Row] = []
    try:
        for row in race(cases, field, settings):
            rows.append(row)
            record.add(row.to_json(), summary=summarize(rows))
            progress(f"{len(rows)}/{len(cases) * len(settings.passes)} {report.one_line(row)}")
    finally:
        if rows:
            print_rows(rows, list(field))
            plot_race(rows, record.path.with_suffix(".png"))
            progress(f"wrote {record.path} and its plot")
    return all(row.ours_is_right for row in rows)


def run_race(
    suite: str, cases: Sequence[Case], ours: Prepare, peers: Sequence[str], settings: Settings
) -> bool:
    """Races `ours` against those of `peers` that the settings allow. Returns whether it was right."""
    field = {OURS: ours} | load_peers(name for name in peers if name in settings.peers)
    return record_race(suite, cases, field, settings)
