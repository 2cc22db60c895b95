"""Runs a race as a suite: with progress lines, a JSON file, tables and a plot."""

from collections.abc import Callable, Mapping, Sequence

from bench import report
from bench.cases import Case
from bench.contenders import OURS, load_peers
from bench.plot import plot_race
from bench.programs import Prepare
from bench.progress import progress
from bench.race import race
from bench.record import Record
from bench.rows import Row, summarize
from bench.settings import Settings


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
