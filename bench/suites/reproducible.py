"""Our training with `reproducible=True`, against our own default."""

import dataclasses
import functools
from collections.abc import Sequence

from bench import contenders, report
from bench.cases import Case, Pass
from bench.contenders import OURS
from bench.programs import Prepare
from bench.race_suite import record_race
from bench.rows import Row
from bench.settings import Settings
from bench.suites import dense
from bench.table import print_table

DEFAULT = "default"
CASES = [case for case in dense.CASES if case.length >= 4096 and case.head_dim <= 128]


def _print_costs(rows: Sequence[Row], names: Sequence[str]) -> None:
    def milliseconds(row: Row, name: str) -> str:
        return f"{row.entries[name].seconds * 1e3:.3f}" if name in row.entries else "FAILED"

    cells = [
        [
            row.case,
            *(milliseconds(row, name) for name in names),
            f"{1 / row.ratio - 1:+.1%}" if row.ratio else "-",
        ]
        for row in rows
    ]
    print_table(["training", "reproducible, ms", "default, ms", "cost"], cells)
    report.print_notes(rows)


def run(cases: Sequence[Case], settings: Settings) -> bool:
    field: dict[str, Prepare] = {
        OURS: functools.partial(contenders.ours, reproducible=True),
        DEFAULT: contenders.ours,
    }
    # The forward pass is reproducible either way.
    settings = dataclasses.replace(settings, passes=(Pass.TRAINING,))
    return record_race("reproducible", cases, field, settings, _print_costs)
