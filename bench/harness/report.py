"""A race as text."""

import collections
from collections.abc import Mapping, Sequence

from bench.harness.rows import Row, summarize
from bench.harness.table import print_table
from bench.suites.attention.cases import Pass
from bench.suites.attention.contenders import OURS
from bench.suites.attention.reference import TOLERANCE


def _speed(row: Row, name: str) -> str:
    if name in row.skipped:
        return "FAILED" if name == OURS else "-"
    entry = row.entries[name]
    speed = f"({entry.tflops:.0f})" if name in row.unranked else f"{entry.tflops:.0f}"
    return speed + (" WRONG" if entry.wrong_results else "")


def _ratio(row: Row) -> str:
    return "-" if row.ratio is None else f"{row.ratio:.3f}"


def one_line(row: Row) -> str:
    speeds = "  ".join(f"{name} {_speed(row, name)}" for name in dict.fromkeys((OURS, *row.entries)))
    return f"{row.case} {row.pass_}: {speeds}  ratio {_ratio(row)}"


def print_skips(rows: Sequence[Mapping[str, str]]) -> None:
    """Each row maps the contenders that did not run to their reasons."""
    skips = collections.Counter(skip for row in rows for skip in row.items())
    for (name, reason), count in skips.items():
        print(f"skipped {name} in {count} of {len(rows)} rows: {reason}")


def print_notes(rows: Sequence[Row]) -> None:
    for case, names in {row.case: row.unranked for row in rows if row.unranked}.items():
        print(f"{case}: the ratio is to the fastest fused peer, and leaves out ({', '.join(names)})")
    print_skips([row.skipped for row in rows])
    for row in rows:
        for name, entry in row.entries.items():
            if errors := ", ".join(f"{result} {error:.2g}" for result, error in entry.wrong_results.items()):
                print(
                    f"WRONG: {name} in {row.case} {row.pass_}: relative error of {errors} (limit {TOLERANCE})"
                )


def print_race(rows: Sequence[Row], contenders: Sequence[str]) -> None:
    for pass_ in Pass:
        cells = [
            [row.case, *(_speed(row, name) for name in contenders), _ratio(row)]
            for row in rows
            if row.pass_ is pass_
        ]
        if cells:
            print_table([f"{pass_}, TFLOP/s", *contenders, "ratio"], cells)
    print()
    print_notes(rows)
    for name, ratios in summarize(rows).items():
        print(
            f"{name}, ours over the fastest peer in {ratios['cases']} cases: "
            f"geometric mean {ratios['geometric_mean']:.3f}, minimum {ratios['minimum']:.3f}",
            flush=True,
        )


def print_costs(rows: Sequence[Row], contenders: Sequence[str], *, ours_title: str) -> None:
    """For two ways of calling jax_fmha: what the first, `OURS`, adds to the time of the second."""

    def cells(row: Row) -> list[str]:
        times = (
            f"{row.entries[name].seconds * 1e3:.3f}" if name in row.entries else "FAILED"
            for name in contenders
        )
        return [row.case, *times, f"{1 / row.ratio - 1:+.1%}" if row.ratio else "-"]

    titles = [f"{ours_title if name == OURS else name}, ms" for name in contenders]
    for pass_ in Pass:
        if lines := [cells(row) for row in rows if row.pass_ is pass_]:
            print_table([pass_, *titles, "cost"], lines)
    print_notes(rows)
